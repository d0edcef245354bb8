// The box that the user draws on the stage, with a mouse, a finger or the arrow keys.

import { getElement } from "./common.js";
import { showMessage } from "./messages.js";
import { positionOverBox } from "./overlay.js";

const MAX_TAP_PIXELS = 2; // a tap clears the box
const MIN_SHORT_SIDE_PIXELS = 4;
const MIN_LONG_SIDE_PIXELS = 8;
const KEY_STEP = 0.02;
const KEY_OFFSETS = { ArrowLeft: [-KEY_STEP, 0], ArrowRight: [KEY_STEP, 0], ArrowUp: [0, -KEY_STEP], ArrowDown: [0, KEY_STEP] };
const INITIAL_KEYBOARD_BOX = [0.3, 0.3, 0.7, 0.7];
const stage = getElement("stage");
const clampToUnit = (value) => Math.min(1, Math.max(0, value));
let box = null;
let isBoxExpected = false;
let hasEnrolledBox = false;
const changeListeners = [];

/** Return left, top, right and bottom in normalized coordinates, or null. */
export const getDrawnBox = () => box;
export const onBoxChange = (listener) => changeListeners.push(listener);

/** Return whether the user is marking objects in this image, so that enrolling all of it would be a mistake. */
export const expectsBox = () => isBoxExpected;

/** Clear `enrolledBox`, unless the user has already drawn another. */
export function prepareNextBox(enrolledBox) {
  hasEnrolledBox = true;
  if (box === enrolledBox) setBox(null);
}

/** Clear the box, and enable or disable drawing. */
export function resetDrawing(isEnabled) {
  stage.classList.toggle("drawing", isEnabled);
  stage.tabIndex = isEnabled ? 0 : -1;
  hasEnrolledBox = false;
  setBox(null, false);
}

function setBox(corners, isExpected = true) {
  box = corners;
  isBoxExpected = isExpected;
  getElement("drawn-box").hidden = !box;
  if (box) positionOverBox(getElement("drawn-box"), box);
  for (const listener of changeListeners) listener();
}

function getSizeInPixels([left, top, right, bottom]) {
  const { width, height } = getElement("frame").getBoundingClientRect();
  return [(right - left) * width, (bottom - top) * height];
}

function isLargeEnough(corners) {
  const size = getSizeInPixels(corners);
  return Math.min(...size) >= MIN_SHORT_SIDE_PIXELS && Math.max(...size) >= MIN_LONG_SIDE_PIXELS;
}

function getNormalizedPoint({ clientX, clientY }) {
  const { left, top, width, height } = getElement("frame").getBoundingClientRect();
  return [clampToUnit((clientX - left) / width), clampToUnit((clientY - top) / height)];
}

stage.onpointerdown = (downEvent) => {
  if (!stage.matches(".drawing") || downEvent.button !== 0 || !downEvent.isPrimary) return;
  const [x0, y0] = getNormalizedPoint(downEvent);
  const resizeBox = (event) => {
    if (event.pointerId !== downEvent.pointerId) return;
    const [x1, y1] = getNormalizedPoint(event);
    const corners = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
    const isTap = Math.max(...getSizeInPixels(corners)) <= MAX_TAP_PIXELS;
    if (isTap) return setBox(null, hasEnrolledBox);
    if (event.type === "pointermove" || isLargeEnough(corners)) return setBox(corners);
    setBox(null);
    showMessage("hint", "That box is too small. Draw a larger one, or zoom in first.");
  };
  stage.setPointerCapture(downEvent.pointerId); // the drag may leave the image
  stage.onpointermove = stage.onpointerup = resizeBox;
  stage.onlostpointercapture = () => (stage.onpointermove = stage.onpointerup = null);
};

// An arrow key moves the box. With Shift, it moves only the lower right corner.
stage.onkeydown = (event) => {
  if (!stage.matches(".drawing")) return;
  if (event.key === "Escape") setBox(null, hasEnrolledBox);
  if (!(event.key in KEY_OFFSETS)) return;
  event.preventDefault();
  const moveEdge = (edge, index) => clampToUnit(edge + (event.shiftKey && index < 2 ? 0 : KEY_OFFSETS[event.key][index % 2]));
  const corners = box?.map(moveEdge) ?? INITIAL_KEYBOARD_BOX;
  if (isLargeEnough(corners)) setBox(corners);
};
