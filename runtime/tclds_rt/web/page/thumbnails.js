// A class's thumbnails, and the dialog that shows one image with all that is stored for it.

import { requestJson } from "./api.js";
import { BACKGROUND, cloneTemplate, formatSentence, getElement, joinSentences, quoteName, setText } from "./common.js";
import { showDialog } from "./dialogs.js";
import { deleteResource } from "./mutations.js";
import { decodePreview, drawPreview, requestImage } from "./overlay.js";

const FIRST_PAGE_SIZE = 11;
const PAGE_SIZE = 60;
const THUMBNAIL_SIZE = 192;
const RETRY_MILLISECONDS = 2000;

const requestSelection = async (id) => decodePreview(await requestJson("GET", `photos/${id}/selection`));

// Thumbnails load lazily, and through fetch, because an <img> cannot send the token.
const viewportObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    viewportObserver.unobserve(target);
    loadThumbnail(target).catch(() => setTimeout(() => target.isConnected && viewportObserver.observe(target), RETRY_MILLISECONDS));
  }
}, { root: document.querySelector("main"), rootMargin: "400px" });

/** Fill `grid` with the `imageIds` of the class `name`: first the `outliers`, and then the newest. */
export function renderThumbnails(grid, name, imageIds, outliers = {}) {
  const remainingIds = [...imageIds].reverse().sort((a, b) => (b in outliers) - (a in outliers));
  const createThumbnail = (id) => {
    const button = cloneTemplate("thumbnail");
    button.dataset.id = id;
    button.ariaLabel = `${id in outliers ? "Odd photo" : "Photo"} ${id} of ${quoteName(name)}`;
    button.classList.toggle("outlier", id in outliers);
    button.onclick = () => showImageDialog(id, name, imageIds.length === 1, outliers[id]);
    viewportObserver.observe(button);
    return button;
  };
  const moreButton = cloneTemplate("more-thumbnails");
  const appendThumbnails = (count) => {
    moreButton.before(...remainingIds.splice(0, count).map(createThumbnail));
    setText(moreButton, remainingIds.length && `+${remainingIds.length}`);
  };
  moreButton.onclick = () => appendThumbnails(PAGE_SIZE);
  grid.replaceChildren(moreButton);
  appendThumbnails(FIRST_PAGE_SIZE);
}

async function loadThumbnail(button) {
  const { id } = button.dataset;
  const preview = getElement("show-selection").checked ? await requestSelection(id) : { image: await requestImage("GET", `photos/${id}`) };
  drawPreview(button.querySelector("canvas"), preview, THUMBNAIL_SIZE);
  button.classList.add("loaded");
}

/** Fill `container` with the source file's name and the context of the image `id`, where it has them. */
async function loadStoredData(id, container) {
  const { source, has_context: hasContext } = await requestJson("GET", `photos/${id}/details`);
  setText(container.querySelector("p"), source && `Taught from ${source}`);
  if (!hasContext) return;
  drawPreview(container.querySelector("canvas"), { image: await requestImage("GET", `photos/${id}/context`) });
  container.querySelector(".context").hidden = false;
}

async function showImageDialog(id, name, isOnlyImage, outlierNote) {
  const figure = cloneTemplate("large-image");
  const [canvas, checkbox] = figure.querySelectorAll("canvas, input");
  const removesClass = isOnlyImage && name !== BACKGROUND;
  const storedData = cloneTemplate("stored-data");
  loadStoredData(id, storedData).catch((error) => setText(storedData.querySelector("p"), formatSentence(error.message)));
  requestSelection(id).then(
    (preview) => {
      checkbox.onchange = () => drawPreview(canvas, { ...preview, heat: checkbox.checked && preview.heat });
      checkbox.onchange();
      figure.classList.add("loaded");
    },
    (error) => setText(figure.querySelector("figcaption"), formatSentence(error.message)),
  );
  figure.querySelector("label").hidden = name === BACKGROUND;
  const shouldRemove = await showDialog(`A photo of ${quoteName(name)}`, {
    detail: joinSentences(outlierNote, removesClass && "It is the only photo, so removing it removes the class too."),
    content: [figure, storedData],
    submitLabel: removesClass ? "Remove photo and class" : "Remove photo",
    style: "danger",
    cancelLabel: "Close",
  });
  if (!shouldRemove) return;
  await deleteResource(removesClass ? `${quoteName(name)} with its only photo` : `a photo of ${quoteName(name)}`, `photos/${id}`);
}
