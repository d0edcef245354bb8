// A polled copy of the server's state. Other processes may change the gallery, and a restart may change any field.

import { requestJson } from "./api.js";
import { repeatWhileVisible, sleep } from "./common.js";

const POLL_MILLISECONDS = 2000;
const REQUEST_TIMEOUT_SECONDS = 30;

export const server = { status: null, classes: [], background: [], error: null };
const listeners = [];
const renameListeners = [];
let lastStartedRefresh = 0;
let lastAppliedRefresh = 0;

/** Call `listener` after each refresh that changes the value of `selectValue()`. */
export function onServerChange(selectValue, listener) {
  let previous;
  listeners.push(() => {
    const current = JSON.stringify(selectValue());
    if (current === previous) return;
    previous = current;
    listener();
  });
}

/** Call `listener` with the old and the new name of each class that any client renames. */
export const onClassRename = (listener) => renameListeners.push(listener);

/** Compare `server.classes` with `newClasses`. A renamed class has a new name and the same oldest image. */
function reportRenames(newClasses) {
  const oldNameByAnchorId = new Map(server.classes.map(({ name, photos }) => [photos[0], name]));
  const newNames = new Set(newClasses.map(({ name }) => name)); // a restored backup has the same names with other ids
  for (const { name, photos } of newClasses) {
    const oldName = oldNameByAnchorId.get(photos[0]) ?? name;
    if (!newNames.has(oldName)) for (const listener of renameListeners) listener(oldName, name);
  }
}

export async function refreshServerState() {
  const refreshId = ++lastStartedRefresh;
  const update = { error: null };
  const fetchField = async (field) => (update[field] = await requestJson("GET", field, { timeoutSeconds: REQUEST_TIMEOUT_SECONDS }));
  for (const { reason } of await Promise.allSettled(["status", "classes", "background"].map(fetchField))) {
    update.error ??= reason?.message;
  }
  if (refreshId < lastAppliedRefresh) return;
  lastAppliedRefresh = refreshId;
  reportRenames(update.classes ?? []);
  Object.assign(server, update);
  for (const listener of listeners) listener();
}

export function startServerPolling() {
  repeatWhileVisible(async () => {
    await refreshServerState();
    await sleep(POLL_MILLISECONDS);
  });
}

/** Return the id of an image of the class `name`. It identifies the class even after a rename. */
export const getAnchorId = (name) => server.classes.find((entry) => entry.name === name)?.photos[0];
