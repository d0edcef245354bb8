// The latest report of `/api/check`. It is valid until the gallery changes.

import { requestJson } from "./api.js";
import { formatCount, formatPercent, formatSentence, joinSentences, quoteName } from "./common.js";
import { runWithProgress } from "./messages.js";
import { server } from "./server.js";

const MAX_CONFUSIONS = 3;
let report = null;

const getValidReport = () => (report?.gallery === server.status?.gallery ? report : null);

export async function checkGallery() {
  const { gallery } = server.status;
  const { classes, confusions } = await runWithProgress("Checking each photo…", () => requestJson("GET", "check"));
  report = { gallery, confusions, classes: new Map(classes.map((entry) => [entry.label, entry])) };
}

/** Return the report's summary, or null without a valid report. */
export function getGalleryAdvice() {
  if (!getValidReport()) return null;
  const adviceCount = [...report.classes.values()].filter(({ advice }) => advice).length;
  const summary = adviceCount ? `There is advice for ${formatCount(adviceCount, "class", "classes")}.` : "Every class looks fine.";
  const confusions = report.confusions.slice(0, MAX_CONFUSIONS).map(({ labels, photos }) => {
    return `${labels.map(quoteName).join(" and ")} are confused in ${formatCount(photos, "photo")}.`;
  });
  return [summary, ...confusions].join(" ");
}

/** Return the advice `text` for the class `name`, and `outliers`, which maps an image id to a note. */
export function getClassAdvice(name) {
  const { accuracy = null, advice, photos: images = [] } = getValidReport()?.classes.get(name) ?? {};
  const sentences = [accuracy !== null && `${formatPercent(accuracy)} recognised.`, advice && formatSentence(advice)];
  const formatNote = ({ looks_like }) => `It looks like ${looks_like === null ? "nothing else that was taught" : quoteName(looks_like)}.`;
  const outliers = Object.fromEntries(images.filter((image) => image.odd).map((image) => [image.id, formatNote(image)]));
  return { text: joinSentences(...sentences), outliers };
}
