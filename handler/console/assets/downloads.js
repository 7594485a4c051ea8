// Saving a batch's results to the user's disk.

import { linesOf, randomId } from "./api.js";
import { columnKey } from "./columns.js";
import { csvBlob } from "./csv.js";
import { element } from "./dom.js";
import { authorization } from "./key.js";
import { answerOf, fileContent, hasFailed, resultLines } from "./results.js";

const ANSWER_COLUMNS = ["response", "finish_reason", "error"];
const WORKER = "assets/redirect-worker.js";

export async function saveJsonl(batch, { failed }) {
  const name = fileName(batch, failed ? "errors.jsonl" : "results.jsonl");
  const fileId = failed ? batch.error_file_id : batch.output_file_id;
  const file = fileId && (await fileContent(fileId));
  if (file) return save(await file.blob(), name);
  if (fileId && (await followRedirect(`v1/files/${fileId}/content`))) return;
  const lines = [];
  for await (const line of resultLines(batch))
    if (hasFailed(JSON.parse(line)) === failed) lines.push(line, "\n");
  save(new Blob(lines), name);
}

/** Saves the finished rows in input order, each with its reply. Resolves to a note on anything left out. */
export async function saveCsv(batch) {
  const answers = new Map();
  for await (const line of resultLines(batch)) {
    const row = JSON.parse(line);
    answers.set(row.custom_id, answerOf(row));
  }
  const inputs = await inputCells(batch);
  const rows = [...(inputs ?? answers).keys()].filter((id) => answers.has(id));
  const cellsOf = (id) => inputs?.get(id) ?? new Map([["custom_id", id]]);
  const columns = [...new Set(rows.flatMap((id) => [...cellsOf(id).keys()]))];
  const table = rows.map((id) => [
    ...columns.map((name) => cellsOf(id).get(name)),
    ...ANSWER_COLUMNS.map((name) => answers.get(id)[name]),
  ]);
  save(
    csvBlob([[...columns, ...ANSWER_COLUMNS.map((name) => unusedName(name, columns))], ...table]),
    fileName(batch, "results.csv"),
  );
  return inputs
    ? ""
    : "This page cannot read the input file, so rows have their custom_id in place of their columns, and failed ones may come last.";
}

/** Each input line's cells, by custom_id. Null if the input is deleted, behind a redirect, or not JSONL. */
async function inputCells({ input_file_id: id }) {
  const inputs = new Map();
  try {
    const file = id.startsWith("file") && !id.includes("/") && (await fileContent(id));
    if (!file) return null;
    for await (const line of linesOf(file)) {
      const { custom_id, cells } = JSON.parse(line);
      if (typeof custom_id !== "string") return null;
      inputs.set(custom_id, areCells(cells) ? new Map(cells) : null);
    }
  } catch (error) {
    if (error.status === 404 || error instanceof SyntaxError) return null;
    throw error;
  }
  return inputs;
}

const areCells = (cells) =>
  Array.isArray(cells) &&
  cells.every(
    (pair) => Array.isArray(pair) && pair.length === 2 && pair.every((text) => typeof text === "string"),
  );

function unusedName(name, columns) {
  const taken = new Set(columns.map(columnKey));
  let unused = name;
  for (let number = 2; taken.has(unused); number++) unused = `${name}_${number}`;
  return unused;
}

const fileName = (batch, ending) => `${batch.metadata?.name?.replace(/\.\w+$/, "") || batch.id}-${ending}`;

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Makes the browser download the target of `path`'s redirect. False if service workers are unavailable. */
async function followRedirect(path) {
  const worker = await startWorker().catch(() => null);
  if (!worker) return false;
  const ticket = new URL(`assets/download/${randomId()}`, document.baseURI).href;
  const { port1, port2 } = new MessageChannel();
  await new Promise((resolve) => {
    port1.onmessage = resolve;
    worker.postMessage(
      { ticket, url: new URL(path, document.baseURI).href, authorization: authorization() },
      [port2],
    );
  });
  location.assign(ticket);
  return true;
}

let policy;

async function startWorker() {
  policy ??= window.trustedTypes?.createPolicy("worker", { createScriptURL: () => WORKER });
  const { active, waiting, installing } = await navigator.serviceWorker.register(
    policy?.createScriptURL("") ?? WORKER,
  );
  const worker = active ?? waiting ?? installing;
  while (!["activated", "redundant"].includes(worker.state))
    await new Promise((resolve) => (worker.onstatechange = resolve));
  return worker.state === "activated" ? worker : null;
}
