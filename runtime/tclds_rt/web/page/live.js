// Polls the camera's newest frame, and shows it on the stage.

import { requestJson } from "./api.js";
import { formatSentence, repeatWhileVisible, sleep } from "./common.js";
import { decodePreview } from "./overlay.js";
import { getEmptyGalleryNote } from "./results.js";
import { onServerChange, refreshServerState, server } from "./server.js";
import { showBadge, showNotice, showView } from "./stage.js";
import { getTask, onTaskChange } from "./tasks.js";

const STALE_SECONDS = 2;
const AGE_UPDATE_MILLISECONDS = 500;
const IDLE_POLL_MILLISECONDS = 100;
const RETRY_MILLISECONDS = 500;
const NO_CAMERA_NOTICE = "Drop a photo here to try it, or to draw a box on it. For a live view, start the server with --camera.";
const NOTICE_BY_STATE = {
  waiting: () => "The camera is sending no frames. Waiting…",
  disconnected: (error) => (error ? `Waiting for the camera. ${formatSentence(error)}` : "The camera is disconnected. Reconnecting…"),
  ended: (error) => (error ? formatSentence(error) : "The video has ended."),
};
let isPaused = false;
let abortController = new AbortController();
let shownFrame = null;

/** Return the live frame on the stage, with its `number`, `image` and `roi`, or null. */
export const getShownFrame = () => shownFrame;

/** Pause or resume the live view. While it is paused, a still image owns the stage. */
export function setLivePaused(shouldPause) {
  isPaused = shouldPause;
  resetLiveView();
}

export function startLiveView() {
  let lastFrameNumber = -1;
  onTaskChange(resetLiveView);
  onServerChange(() => [server.status?.camera, server.error], resetLiveView);
  document.addEventListener("visibilitychange", resetLiveView);
  setInterval(showFrameAge, AGE_UPDATE_MILLISECONDS);
  repeatWhileVisible(async () => {
    if (isPaused || !server.status?.camera) return sleep(IDLE_POLL_MILLISECONDS);
    const { signal } = abortController;
    try {
      const frame = await requestJson("GET", "live", { query: { after: lastFrameNumber, job: getTask() }, signal });
      if (frame.state === "live") {
        lastFrameNumber = frame.number;
        showFrame(frame, signal); // not awaited, so that the next request overlaps the decoding
        return;
      }
      if (frame.state === "waiting" && shownFrame) shownFrame.isCameraIdle = true; // a time-lapse camera, or a stalled one
      else showLiveNotice(NOTICE_BY_STATE[frame.state](frame.error));
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 404) await refreshServerState(); // the server has restarted without a camera
      else showLiveNotice(formatSentence(error.message));
    }
    await sleep(RETRY_MILLISECONDS);
  });
}

/** Abort the pending request, whose response would be out of date, and show the initial notice. */
function resetLiveView() {
  abortController.abort();
  abortController = new AbortController();
  if (server.status?.camera) showLiveNotice(getTask() === "find" ? "Searching… The first result can take a while." : "Waiting for the camera…");
  else if (server.status) showLiveNotice(NO_CAMERA_NOTICE);
  else showLiveNotice(server.error ? formatSentence(server.error) : "Connecting…");
}

async function showFrame(frame, signal) {
  const arrivalTime = performance.now() - 1000 * frame.age;
  const preview = await decodePreview(frame.picture);
  if (signal.aborted) return;
  const note = frame.error ? formatSentence(frame.error) : getEmptyGalleryNote();
  shownFrame = { ...frame, ...preview, note, arrivalTime };
  showView(shownFrame);
  showFrameAge();
}

/** Show the age of the frame on the stage, which stays there until the next result replaces it. */
function showFrameAge() {
  if (!shownFrame) return;
  const ageSeconds = (performance.now() - shownFrame.arrivalTime) / 1000;
  if (ageSeconds < STALE_SECONDS) showBadge("Live", true);
  else showBadge(`${Math.round(ageSeconds)} s ago${shownFrame.isCameraIdle ? " · no newer frame from the camera" : ""}`);
}

function showLiveNotice(text) {
  shownFrame = null;
  if (!isPaused) showNotice(text);
}
