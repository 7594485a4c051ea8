// Reads the chosen file, either as rows for a template or as an OpenAI batch file that is ready to send.

import { decode } from "./decoding.js";
import { readDelimited } from "./delimited.js";

const MOST_BYTES = 100 * 2 ** 20; // rows are held in memory
const HEAD_BYTES = 5 * 2 ** 20; // more than the longest line of a batch
const USE_COMMAND = "Use `emberline batch run`";
const PACKED = /^(PK\x03\x04|PAR1|\x1f\ufffd)/;

/** Returns `{rows, isJson, facts}`. An OpenAI batch file has its bytes in `ready`, and just a few rows. */
export async function readInput(file) {
  const head = await file.slice(0, HEAD_BYTES).text();
  if (PACKED.test(head))
    throw new Error(`The console reads CSV, TSV, JSONL and text. ${USE_COMMAND} for xlsx, Parquet or gzip.`);
  const asItIs = readyBatch(head, file);
  if (asItIs) return asItIs;
  if (file.size > MOST_BYTES)
    throw new Error(`The console reads tables of up to 100 MiB. ${USE_COMMAND} for this one.`);
  const { text, encoding } = decode(new Uint8Array(await file.arrayBuffer()));
  const recoded = encoding !== "UTF-8" && readyBatch(text, new Blob([text]));
  if (recoded) return recoded;
  const { rows, isJson = false, delimiter } = readRows(text, file.name.toLowerCase());
  if (!rows.length) throw new Error("The file holds no rows.");
  return { rows, isJson, facts: [encoding, delimiter].filter(Boolean) };
}

function readyBatch(text, blob) {
  const rows = [];
  try {
    for (const [at, line] of text.trimStart().split("\n", 3).entries())
      rows.push(jsonRow(JSON.parse(line), at + 1));
  } catch {
    // The server checks every line, and names those that are wrong.
  }
  return rows.length && isBatchLine(rows[0].fields)
    ? { rows, ready: blob, facts: ["OpenAI batch file, sent as it is"] }
    : null;
}

/** True even for a malformed batch line, so that it is reported as one. False for an e-mail with a `body`. */
export function isBatchLine(fields) {
  const envelope = ["custom_id", "method", "url"].filter((key) => fields.has(key)).length;
  const body = fields.get("body");
  return isObject(body) ? envelope > 0 || "messages" in body : envelope === 3;
}

function readRows(text, name) {
  if (/\.(jsonl?|ndjson)$/.test(name) || /^\s*(\[\s*)?\{\s*"/.test(text))
    return { rows: readJson(text), isJson: true };
  if (name.endsWith(".txt") && !/^\s*[^\n\t]*\t/.test(text)) {
    return {
      rows: numberedLines(text).map(([line, prompt]) => ({ line, fields: new Map([["prompt", prompt]]) })),
    };
  }
  return readDelimited(text, /\.(tsv|tab|txt)$/.test(name));
}

const numberedLines = (text) =>
  text
    .split("\n")
    .map((line, at) => [at + 1, line])
    .filter(([, line]) => line.trim());

function readJson(text) {
  if (text.trimStart().startsWith("["))
    return parseJson(text, "The file").map((value, at) => jsonRow(value, at + 1));
  return numberedLines(text).map(([line, json]) => jsonRow(parseJson(json, `Line ${line}`), line));
}

function jsonRow(value, line) {
  if (!isObject(value)) throw new Error(`Line ${line} is not a JSON object.`);
  return { line, fields: new Map(Object.entries(value)) };
}

export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON?.(value);

export function parseJson(text, where) {
  try {
    return JSON.parse(text, keepDigits);
  } catch (error) {
    throw new Error(`${where} cannot be read as JSON: ${error.message}`);
  }
}

/** Keeps a number's digits as written. JavaScript would round a long id, and turn 1.0 into 1. */
function keepDigits(key, value, context) {
  if (typeof value !== "number") return value;
  if (context?.source) return String(value) === context.source ? value : JSON.rawJSON(context.source);
  if (Math.abs(value) > Number.MAX_SAFE_INTEGER)
    throw new Error("this browser would round one of its numbers.");
  return value;
}
