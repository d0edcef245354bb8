// Sends enrollment requests, and reports their outcomes.

import { revealClass } from "./classes.js";
import { BACKGROUND, formatCount, joinSentences, quoteName } from "./common.js";
import { runWithProgress, withErrorMessage } from "./messages.js";
import { reportMutations, sendMutation } from "./mutations.js";
import { getSimilarNameHint } from "./names.js";
import { getAnchorId, refreshServerState } from "./server.js";

const MAX_WARNINGS = 3;

/** Return the request that adds images to the class `name`, for `sendEnrollments`. */
export function createEnrollment(name, { path = name === BACKGROUND ? "background" : "enroll", body, box } = {}) {
  return { name, path, body, query: { name: name === BACKGROUND ? null : name, box, beside: getAnchorId(name) } };
}

/** Send `enrollments` in order, continuing after a failure. Return whether all succeeded. */
export async function sendEnrollments(...enrollments) {
  const mutations = [];
  for (const [index, { name, path, ...options }] of enrollments.entries()) {
    const progress = enrollments.length > 1 ? ` (${index + 1} of ${enrollments.length})` : "";
    const sendEnrollment = withErrorMessage(`Nothing was added to ${quoteName(name)}`, async () => {
      mutations.push(await sendMutation("POST", path, options));
    });
    await runWithProgress(`Learning ${quoteName(name)}${progress}…`, sendEnrollment);
  }
  if (!mutations.length) return false;
  const results = mutations.map(({ result }) => result);
  await refreshServerState();
  const summary = joinSentences(formatSummary(results, enrollments[0].query.box), ...results.flatMap(listWarnings).slice(0, MAX_WARNINGS));
  if (results[0].interrupted) reportMutations(`The camera dropped out while you held. ${summary}`, mutations, "error");
  else reportMutations(summary, mutations);
  revealClass(results[0].label);
  return mutations.length === enrollments.length;
}

function formatSummary(results, box) {
  const addedCount = results.reduce((sum, { added }) => sum + added, 0);
  const [{ label, photos: imageCount, contexts_added: contextCount }] = results;
  const name = quoteName(label);
  if (results.length > 1) return `Added ${formatCount(addedCount, "photo")} to ${results.length} classes.`;
  if (contextCount) return `${name} had that box as a close-up. Its surroundings are now stored too.`;
  if (!addedCount) return `Nothing was added: ${name} had ${box ? "that box" : "those photos"} already.`;
  if (box) return `Added 1 box to ${name}, which now has ${formatCount(imageCount, "photo")}.`;
  return `Added ${formatCount(addedCount, "photo")} to ${name}, which now has ${imageCount}.`;
}

function listWarnings({ label, added, photos: imageCount, other_labels: otherLabels }) {
  const subject = added > 1 ? `A photo of ${quoteName(label)}` : `The new photo of ${quoteName(label)}`;
  const duplicateWarning = otherLabels.length && `${subject} is also in ${otherLabels.map(quoteName).join(" and ")}.`;
  const isNewClass = added === imageCount;
  return [duplicateWarning, isNewClass && getSimilarNameHint(label)].filter(Boolean);
}
