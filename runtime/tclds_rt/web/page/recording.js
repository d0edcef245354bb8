// The "Hold to teach" button, which records camera frames while a mouse, a finger or a key holds it.

import { requestJson, sendRequest } from "./api.js";
import { getElement } from "./common.js";
import { createEnrollment, sendEnrollments } from "./enrollment.js";
import { showMessage, withErrorMessage } from "./messages.js";
import { requireClassName } from "./names.js";

const MIN_HOLD_MILLISECONDS = 400; // a shorter press is a click, which may be accidental
const button = getElement("record");
const isActivationKey = (event) => event.key === " " || event.key === "Enter";
let stopRecording = null; // while recording, a function that takes the release time, or null to cancel

const startRecording = withErrorMessage("Nothing was added", async ({ timeStamp: pressTime }) => {
  const name = stopRecording ? null : requireClassName();
  if (name === null) return;
  const stopped = new Promise((resolve) => (stopRecording = resolve));
  let id, enrollment, releaseTime, timer;
  renderButton(true);
  try {
    const recording = await requestJson("POST", "recordings");
    id = recording.id;
    enrollment = createEnrollment(name, { path: `recordings/${id}/enroll` });
    timer = setTimeout(stopRecording, 1000 * recording.max_seconds, Infinity);
    releaseTime = await stopped;
  } finally {
    clearTimeout(timer);
    stopRecording = null;
    renderButton(false);
  }
  if (releaseTime !== null && releaseTime - pressTime >= MIN_HOLD_MILLISECONDS) return sendEnrollments(enrollment);
  showMessage("hint", `Nothing was added.${releaseTime === null ? "" : " Keep the button down while you turn the object."}`);
  await sendRequest("DELETE", `recordings/${id}`);
});

export function initRecordButton() {
  button.onpointerdown = (event) => {
    if (event.button !== 0) return;
    button.setPointerCapture(event.pointerId); // the pointer may leave the button during the recording
    startRecording(event);
  };
  button.onkeydown = (event) => {
    if (event.key === "Escape") stopRecording?.(null);
    else if (isActivationKey(event) && !event.repeat) startRecording(event);
  };
  button.onpointerup = (event) => stopRecording?.(event.timeStamp);
  button.onkeyup = (event) => void (isActivationKey(event) && stopRecording?.(event.timeStamp));
  button.onpointercancel = button.onblur = () => stopRecording?.(null);
  button.oncontextmenu = (event) => event.preventDefault(); // a long touch would open the context menu
}

function renderButton(isRecording) {
  button.classList.toggle("recording", isRecording);
  button.textContent = isRecording ? "Recording…" : "Hold to teach";
}
