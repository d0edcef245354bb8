// The still image: a frozen frame or an opened file. It can be enrolled, and its result follows gallery changes.

import { requestBlob, requestJson } from "./api.js";
import { expectsBox, getDrawnBox, prepareNextBox, resetDrawing } from "./box.js";
import { BACKGROUND, formatSentence, sleep } from "./common.js";
import { createEnrollment, sendEnrollments } from "./enrollment.js";
import { createFormData, createUpload, filterImages } from "./files.js";
import { getShownFrame, setLivePaused } from "./live.js";
import { showMessage, withErrorMessage } from "./messages.js";
import { requireClassName } from "./names.js";
import { cropImage, requestImage } from "./overlay.js";
import { getEmptyGalleryNote, resetResultHeight } from "./results.js";
import { onServerChange, server } from "./server.js";
import { showBadge, showView } from "./stage.js";
import { getTask, onTaskChange, selectTask } from "./tasks.js";

const MAX_ATTEMPTS = 20;
const RETRY_MILLISECONDS = 500;
let still = null;
let lastUpdateId = 0;

export const hasStill = () => still !== null;

onTaskChange(updateResult);
onServerChange(() => [server.status?.gallery, server.status?.model, server.classes.length, server.background.length, server.error], updateResult);

export const openImage = withErrorMessage("That photo cannot be opened", async (uploads) => {
  const images = filterImages(uploads);
  if (images.length > 1) return showMessage("hint", "Open one photo at a time. To teach from several, drop them beside the view.");
  const body = createFormData(images);
  setStill({ body, image: await requestImage("POST", "preview", { body }), title: `Photo: ${images[0].path}` });
});

export const freezeFrame = withErrorMessage("The view cannot be frozen", async () => {
  const file = await fetchShownFrame();
  setStill({ body: createFormData([createUpload(file)]), image: await createImageBitmap(file), title: "Frozen" });
});

export const closeStill = () => setStill(null);

export async function enrollStill() {
  const box = getDrawnBox();
  if (!box && expectsBox()) return showMessage("hint", "Draw a box around the next object first.");
  const name = requireClassName();
  if (name === null) return;
  const enrolledStill = still;
  const isEnrolled = await sendEnrollments(createEnrollment(name, { body: still.body, box }));
  if (!isEnrolled || !box) return;
  if (still === enrolledStill) prepareNextBox(box);
  selectTask("find"); // Classify would give a whole scene one label at most
}

export const enrollBackgroundFrame = withErrorMessage("Nothing was added to the empty view", async () => {
  const body = createFormData([createUpload(await fetchFrame())]);
  await sendEnrollments(createEnrollment(BACKGROUND, { body }));
});

const createFrameFile = (blob) => new File([blob], "frame.jpg");

/** Return the camera's frame `number` at full resolution, or by default its newest frame. */
const fetchFrame = async (number) => createFrameFile(await requestBlob("GET", "frame", { query: { number } }));

/** Return the frame on the stage. If the server has discarded it, the preview is the only copy. */
async function fetchShownFrame() {
  const frame = getShownFrame();
  if (!frame) return fetchFrame();
  return fetchFrame(frame.number).catch(async () => createFrameFile(await cropImage(frame.image, frame.roi ?? [0, 0, 1, 1])));
}

function setStill(newStill) {
  still = newStill;
  setLivePaused(hasStill());
  resetDrawing(hasStill());
  resetResultHeight();
  updateResult();
}

/** Run the selected task on the still image, and show the result unless a later call has superseded this one. */
async function updateResult() {
  const updateId = ++lastUpdateId;
  if (!still) return;
  const { body, image, title } = still;
  const showIfCurrent = (view) => updateId === lastUpdateId && showView({ image, ...view });
  showBadge(title);
  showIfCurrent({ note: server.classes.length ? "Looking…" : getEmptyGalleryNote() });
  if (!server.classes.length) return;
  try {
    for (let attempt = 1; updateId === lastUpdateId; attempt++) {
      const [{ result, picture, error }] = await requestJson("POST", getTask(), { query: { pictures: true }, body });
      if (error) throw new Error(error);
      // The prototypes briefly lag behind another process's change to the gallery.
      if (result.gallery === server.status.gallery || attempt === MAX_ATTEMPTS) return showIfCurrent({ result, heat: picture.heat });
      await sleep(RETRY_MILLISECONDS);
    }
  } catch (error) {
    showIfCurrent({ note: formatSentence(error.message) });
  }
}
