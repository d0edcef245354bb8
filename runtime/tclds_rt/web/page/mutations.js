// Gallery mutations. Each is reported in a message with an Undo button.

import { sendRequest } from "./api.js";
import { runWithProgress, showMessage, withErrorMessage } from "./messages.js";
import { refreshServerState } from "./server.js";

/** Return the response's JSON `result`, and an `undoId`, which is null if there is nothing to undo. */
export async function sendMutation(method, path, { query, ...options } = {}) {
  try {
    const response = await sendRequest(method, path, { ...options, query: { ...query, undoable: true } });
    return { result: response.status === 204 ? null : await response.json(), undoId: response.headers.get("Undo") };
  } catch (error) {
    throw Object.assign(error, { isOutcomeUnknown: !error.status });
  }
}

/** Show `text` with a button that undoes `mutations`. The caller has refreshed the server state. */
export function reportMutations(text, mutations, kind = "done") {
  const undoIds = mutations.map(({ undoId }) => undoId).filter(Boolean);
  showMessage(kind, text, undoIds.length ? () => undoMutations(undoIds) : null);
}

/** Delete the resource at `path`, which the messages call `description`. The caller has asked for confirmation. */
export const deleteResource = withErrorMessage("Nothing was removed", async (description, path, query) => {
  const mutation = await runWithProgress(`Removing ${description}…`, () => sendMutation("DELETE", path, { query }));
  await refreshServerState();
  reportMutations(`Removed ${description}.${mutation.undoId ? "" : " It was too large to keep for Undo."}`, [mutation]);
});

/** Undo `undoIds` in reverse order. After a failure, the error message offers the remaining ones if a retry can work. */
async function undoMutations(undoIds) {
  try {
    await runWithProgress("Undoing…", async () => {
      for (; undoIds.length; undoIds.pop()) await sendRequest("POST", `undo/${undoIds.at(-1)}`);
      await refreshServerState();
    });
    showMessage("hint", "Undone.");
  } catch (error) {
    const isPermanent = error.status === 400 && !error.headers.has("Undo");
    showMessage("error", `That could not be undone: ${error.message}.`, isPermanent ? null : () => undoMutations(undoIds));
  }
}
