// The list of class cards, and the background card below it.

import { checkGallery, getClassAdvice, getGalleryAdvice } from "./advice.js";
import { BACKGROUND, cloneTemplate, formatCount, formatSentence, getElement, joinSentences, quoteName, setText } from "./common.js";
import { promptText, showDialog } from "./dialogs.js";
import { withErrorMessage } from "./messages.js";
import { deleteResource, reportMutations, sendMutation } from "./mutations.js";
import { chooseName, getSimilarNameHint } from "./names.js";
import { onServerChange, refreshServerState, server } from "./server.js";
import { renderThumbnails } from "./thumbnails.js";

const PAGE_SIZE = 30;
const MAX_CLASSES_WITHOUT_FILTER = 6;
const list = getElement("classes");
const filter = getElement("filter");
const matchesFilter = (name) => name.toLowerCase().includes(filter.value.trim().toLowerCase());
const findCard = (name) => [...list.children].find((card) => card.dataset.name === name);
let visibleCount = PAGE_SIZE;
let cardCache = new Map();
let pinnedName = null;

export function initClassList() {
  filter.oninput = renderClassList;
  filter.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // otherwise the same key event would activate the focused button
    list.querySelector(".name")?.focus();
  };
  getElement("show-selection").onchange = renderClassList;
  getElement("more").onclick = () => {
    visibleCount += PAGE_SIZE;
    renderClassList();
  };
  getElement("check").onclick = withErrorMessage("The gallery cannot be checked", () => checkGallery().then(renderClassList));
  getElement("remove-background").onclick = () => confirmRemoval(BACKGROUND, server.background.length, "background");
  onServerChange(() => [server.classes, server.status?.gallery, server.error], renderClassList);
  onServerChange(() => server.background, renderBackground);
}

/** Make the class `name` visible in spite of the filter and the pagination. */
export function revealClass(name) {
  if (name === BACKGROUND) return;
  if (!matchesFilter(name)) filter.value = "";
  pinnedName = name;
  renderClassList();
}

function renderClassList() {
  const { classes, error } = server;
  const matches = classes.filter(({ name }) => matchesFilter(name));
  const visible = [...matches.slice(visibleCount).filter(({ name }) => name === pinnedName), ...matches.slice(0, visibleCount)];
  renderCards(visible);
  getElement("count").textContent = formatCount(classes.length, "class", "classes");
  getElement("gallery-tools").hidden = !classes.length;
  filter.hidden = classes.length <= MAX_CLASSES_WITHOUT_FILTER && !filter.value;
  const emptyText = classes.length ? "No class has such a name." : "What you teach appears here. Five varied photos are a good start.";
  setText(getElement("no-classes"), error ? formatSentence(error) : !matches.length && emptyText);
  setText(getElement("advice"), getGalleryAdvice());
  const hiddenCount = matches.length - visible.length;
  setText(getElement("more"), hiddenCount && `Show more (${hiddenCount.toLocaleString("en")} left)`);
}

/** Show a card for each of `entries`. Unchanged cards are reused with their thumbnails, and the focus stays on its class. */
function renderCards(entries) {
  const focused = list.contains(document.activeElement) ? document.activeElement : null;
  const getCacheKey = (entry) => JSON.stringify([entry, getClassAdvice(entry.name), getElement("show-selection").checked]);
  const keyedEntries = entries.map((entry) => [getCacheKey(entry), entry]);
  cardCache = new Map(keyedEntries.map(([key, entry]) => [key, cardCache.get(key) ?? createCard(entry)]));
  list.replaceChildren(...cardCache.values());
  if (!focused) return;
  const findReplacement = () => findCard(focused.closest("li").dataset.name)?.querySelector(".name") ?? getElement("count");
  (focused.isConnected ? focused : findReplacement()).focus({ preventScroll: true });
}

function renderBackground() {
  const imageIds = server.background;
  getElement("background").querySelector(".count").textContent = formatCount(imageIds.length, "photo");
  getElement("remove-background").hidden = !imageIds.length;
  renderThumbnails(getElement("background").querySelector(".thumbnails"), BACKGROUND, imageIds);
}

function createCard({ name, photos: imageIds }) {
  const card = cloneTemplate("class");
  const advice = getClassAdvice(name);
  card.dataset.name = card.querySelector(".name").textContent = name;
  card.querySelector(".count").textContent = formatCount(imageIds.length, "photo");
  setText(card.querySelector(".advice"), advice.text);
  card.querySelector(".name").onclick = () => chooseName(name);
  card.querySelector(".rename").onclick = () => renameClass(name);
  card.querySelector(".remove").onclick = () => confirmRemoval(name, imageIds.length, "classes", { name });
  renderThumbnails(card.querySelector(".thumbnails"), name, imageIds, advice.outliers);
  return card;
}

async function renameClass(name) {
  const onSubmit = async (input) => {
    const newName = input.trim(); // a phone's keyboard appends a space
    const mutation = await sendMutation("PATCH", "classes", { query: { name }, json: { name: newName } });
    await refreshServerState();
    reportMutations(joinSentences(`Renamed ${quoteName(name)} to ${quoteName(newName)}.`, getSimilarNameHint(newName)), [mutation]);
    revealClass(newName);
    return newName;
  };
  const finalName = await promptText(`Rename ${quoteName(name)} to`, { submitLabel: "Rename", value: name, onSubmit });
  findCard(finalName ?? name)?.querySelector(".rename").focus();
}

async function confirmRemoval(name, imageCount, path, query) {
  const description = `${quoteName(name)} and its ${formatCount(imageCount, "photo")}`;
  const isConfirmed = await showDialog(`Remove ${description}?`, { submitLabel: "Remove", style: "danger" });
  if (isConfirmed) await deleteResource(description, path, query);
}
