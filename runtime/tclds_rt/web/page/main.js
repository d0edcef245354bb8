// The entry point: binds the controls, and starts polling.

import { expectsBox, onBoxChange } from "./box.js";
import { initClassList } from "./classes.js";
import { BACKGROUND, getElement, ignoreRepeatedClicks } from "./common.js";
import { acceptDrops, chooseFiles } from "./files.js";
import { startLiveView } from "./live.js";
import { showMessage } from "./messages.js";
import { getChosenName, requireClassName } from "./names.js";
import { initRecordButton } from "./recording.js";
import { onServerChange, server, startServerPolling } from "./server.js";
import { closeStill, enrollBackgroundFrame, enrollStill, freezeFrame, hasStill, openImage } from "./still.js";
import { initTasks } from "./tasks.js";
import { enrollUploads } from "./uploads.js";

const enrollStillOnce = ignoreRepeatedClicks(enrollStill);

/** Show the controls that apply to the stage's content. */
function renderControls() {
  const hasCamera = Boolean(server.status?.camera);
  const isLive = hasCamera && !hasStill();
  const visibilityById = {
    "record": isLive,
    "record-hint": isLive,
    "freeze": isLive,
    "capture-background": isLive,
    "background-prompt": isLive && !server.background.length && !sessionStorage.declinedEmptyView,
    "back": hasStill(),
    "enroll-still": hasStill(),
    "draw-hint": hasStill(),
    "drop-hint": !hasStill(),
  };
  for (const [id, isVisible] of Object.entries(visibilityById)) getElement(id).hidden = !isVisible;
  getElement("back").textContent = hasCamera ? "Back to camera" : "Close photo";
  getElement("enroll-still").textContent = expectsBox() ? "Teach the box" : "Teach it whole";
  getElement("add").classList.toggle("primary", !isLive && !hasStill());
}

function renderServerStatus() {
  if (!server.status) return;
  const { camera, backend, max_upload_bytes } = server.status;
  getElement("server-info").textContent = `${camera ?? "No camera"} · ${backend}`;
  getElement("limit").textContent = `, up to ${max_upload_bytes / 1e6} MB at a time`;
  renderControls();
}

function chooseImagesToEnroll() {
  const name = getChosenName();
  chooseFiles(true, (uploads) => enrollUploads(uploads, name));
}

/** Continue from the name field to the primary enrollment control. */
function handleNameSubmit(event) {
  event.preventDefault();
  if (requireClassName() === null) return;
  if (hasStill()) return enrollStillOnce();
  if (getElement("record").hidden) return chooseImagesToEnroll();
  getElement("record").focus();
  showMessage("hint", "Now hold Space or the button, and turn the object.");
}

getElement("name-form").onsubmit = handleNameSubmit;
getElement("add").onclick = chooseImagesToEnroll;
getElement("enroll-still").onclick = enrollStillOnce;
getElement("open-image").onclick = () => chooseFiles(false, openImage);
getElement("freeze").onclick = ignoreRepeatedClicks(async () => {
  await freezeFrame();
  getElement("stage").focus();
});
getElement("back").onclick = ignoreRepeatedClicks(() => {
  closeStill();
  getElement(getElement("freeze").hidden ? "open-image" : "freeze").focus();
});
getElement("capture-background").onclick = getElement("accept-prompt").onclick = ignoreRepeatedClicks(enrollBackgroundFrame);
getElement("add-background").onclick = () => chooseFiles(true, (uploads) => enrollUploads(uploads, BACKGROUND));
getElement("decline-prompt").onclick = () => {
  sessionStorage.declinedEmptyView = true;
  renderControls();
};
acceptDrops(
  (target) => target.closest("#view, [data-name]") ?? getElement("controls"),
  (zone, uploads) => (zone.id === "view" ? openImage(uploads) : enrollUploads(uploads, zone.dataset.name)),
);
onBoxChange(renderControls);
onServerChange(() => [server.status, server.background.length], renderServerStatus);
initTasks();
initRecordButton();
initClassList();
startLiveView();
startServerPolling();
