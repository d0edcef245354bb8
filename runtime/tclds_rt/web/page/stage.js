// The stage: shows an image with its result, or a notice.

import { getDrawnBox, onBoxChange } from "./box.js";
import { setClassColor } from "./colors.js";
import { cloneTemplate, formatPercent, getElement, setText } from "./common.js";
import { layOutLabels } from "./labels.js";
import { drawPreview, positionOverBox } from "./overlay.js";
import { groupByLabel, showResult } from "./results.js";
import { getTask, onTaskChange } from "./tasks.js";

let currentView = null;
const redrawView = () => currentView && drawView(currentView);

getElement("heat").onchange = redrawView;
onBoxChange(redrawView);
onTaskChange(() => (getElement("heat").disabled = getTask() === "find"));
new ResizeObserver(redrawView).observe(getElement("frame"));

/** Show `view`, which has an `image`, optionally `heat` and `roi`, and either a `result` or a `note`. */
export function showView(view) {
  currentView = view;
  getElement("frame").hidden = false;
  setText(getElement("notice"), null);
  showResult(view.result, view.note);
  drawView(view);
}

export const showBadge = (text, isLive = false) => setText(getElement("badge"), text).classList.toggle("live", isLive);

/** Replace the image with `text`, so that a stale frame cannot be mistaken for a live one. */
export function showNotice(text) {
  currentView = null;
  getElement("frame").hidden = getElement("badge").hidden = true;
  setText(getElement("notice"), text);
  showResult(null, "");
}

function drawView({ image, heat, result, roi }) {
  const isDrawing = Boolean(getDrawnBox()); // the overlays would hide the edges of the object
  const isHeatVisible = getElement("heat").checked && !result?.empty && !isDrawing;
  drawPreview(getElement("image"), { image, heat: isHeatVisible && heat });
  getElement("stage").style.setProperty("--aspect-ratio", image.width / image.height);
  const outlines = result?.detections && !isDrawing ? createDetectionOverlays(result.detections) : [];
  if (isHeatVisible && result?.label) outlines.push(createOutline("result-box", result.box));
  if (roi) outlines.push(createOutline("roi", roi));
  getElement("boxes").replaceChildren(...outlines);
}

/** Return the outlines and labels of `detections`. Where a name does not fit, its number in the list replaces it. */
function createDetectionOverlays(detections) {
  const names = [...groupByLabel(detections).keys()];
  const items = detections.map(({ label, confidence, box }) => {
    const number = names.indexOf(label) + 1;
    return { box, texts: [`${label} ${formatPercent(confidence)}`, label, `${number}`] };
  });
  const { width, height } = getElement("frame").getBoundingClientRect();
  const labels = layOutLabels(items, width, height).map(({ text, style }, index) => {
    const label = setClassColor(setText(cloneTemplate("box-label"), text), detections[index].label);
    Object.assign(label.style, style);
    return label;
  });
  const outlines = detections.map(({ label, box }) => setClassColor(createOutline("detection", box), label));
  return [...outlines.reverse(), ...labels.reverse()]; // the most confident detection is on top
}

function createOutline(className, box) {
  const outline = positionOverBox(cloneTemplate("box"), box);
  outline.classList.add(className);
  return outline;
}
