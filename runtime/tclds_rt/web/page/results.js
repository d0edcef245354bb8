// The panel below the stage: a result's summary, with its candidates or the list of its detections.

import { setClassColor } from "./colors.js";
import { cloneTemplate, formatCount, formatPercent, getElement } from "./common.js";
import { server } from "./server.js";
import { onTaskChange } from "./tasks.js";

const MAX_CANDIDATES = 3;
const MAX_LISTED_CONFIDENCES = 4;
const MAX_LARGE_LABEL_LENGTH = 16;
const panel = getElement("result");

export const resetResultHeight = () => panel.style.removeProperty("--max-seen-height");

onTaskChange(resetResultHeight);
screen.orientation?.addEventListener("change", resetResultHeight);

export function getEmptyGalleryNote() {
  return `${server.background.length ? "Only the empty view is taught" : "Nothing is taught yet"}. Name an object, then teach it.`;
}

/** Return a map from labels to the confidences of their `detections`, sorted so that it is stable between frames. */
export function groupByLabel(detections) {
  const groups = new Map();
  for (const { label, confidence } of detections) groups.set(label, [...(groups.get(label) ?? []), confidence]);
  return new Map([...groups].sort(([a], [b]) => a.localeCompare(b)));
}

/** Show `result`, or `note` if there is none. The panel only grows, so that the buttons below it do not jitter. */
export function showResult(result, note) {
  const groups = [...groupByLabel(result?.detections ?? [])];
  const [label, detail] = result ? formatResult(result, groups.length) : ["", note];
  getElement("label").textContent = label;
  getElement("label").classList.toggle("unknown", !result?.label && !groups.length);
  getElement("label").classList.toggle("long", label.length > MAX_LARGE_LABEL_LENGTH);
  getElement("detail").textContent = detail;
  getElement("candidates").replaceChildren(...(result?.candidates ?? []).slice(0, MAX_CANDIDATES).map(createCandidateRow));
  getElement("counts").replaceChildren(...groups.map(createCountRow));
  panel.style.setProperty("--max-seen-height", `${panel.getBoundingClientRect().height}px`);
}

function formatResult({ detections, label, confidence, empty }, classCount) {
  if (detections?.length) return [`${detections.length} found`, `Of ${formatCount(classCount, "class", "classes")}`];
  if (detections) return ["Nothing found", "No taught object is in view"];
  if (label !== null) return [label, `${formatPercent(confidence)} sure`];
  return empty ? ["Empty", "It looks like the empty view"] : ["Unknown", "Nothing taught fits"];
}

function createCandidateRow({ label, probability }) {
  const row = cloneTemplate("candidate");
  row.querySelector(".name").textContent = label;
  row.querySelector("progress").value = probability;
  row.querySelector(".probability").textContent = formatPercent(probability);
  return row;
}

function createCountRow([label, confidences], index) {
  const row = setClassColor(cloneTemplate("count"), label);
  const percentages = confidences.map(formatPercent);
  row.dataset.number = index + 1;
  row.querySelector(".name").textContent = label;
  row.querySelector("b").textContent = `×${confidences.length}`;
  row.querySelector(".muted").textContent =
    percentages.length > MAX_LISTED_CONFIDENCES ? `${percentages.at(-1)} to ${percentages[0]}` : percentages.join(", ");
  return row;
}
