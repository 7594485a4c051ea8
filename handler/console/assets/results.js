// Reading a batch's results.

import { call, linesOf } from "./api.js";
import { cellText } from "./columns.js";

export const hasFailed = (row) => row.response?.status_code !== 200;

/** The response with a file's content, or null if it redirects to S3, which a page may not read. */
export async function fileContent(id) {
  const response = await call(`files/${id}/content`, { redirect: "manual" });
  return response.type === "opaqueredirect" ? null : response;
}

/** The lines that have finished. This route never redirects, but Lambda may cut it short. */
export async function* resultLines(batch) {
  let missing = batch.request_counts.completed + batch.request_counts.failed;
  for await (const line of linesOf(await call(`batches/${batch.id}/results`))) {
    missing--;
    yield line;
  }
  if (missing > 0)
    throw new Error("The results were cut short. Try again, or use `emberline batch results`.");
}

export async function* failedRows(batch) {
  const file = batch.error_file_id && (await fileContent(batch.error_file_id));
  for await (const line of file ? linesOf(file) : resultLines(batch)) {
    const row = JSON.parse(line);
    if (hasFailed(row)) yield row;
  }
}

/** A result's `response`, `finish_reason` and `error` cells, for any endpoint. */
export function answerOf(row) {
  const body = row.response?.body ?? row;
  if (body.error) return { error: body.error.message };
  if (body.choices)
    return { response: oneCell(body.choices.map(said)), finish_reason: body.choices[0].finish_reason };
  if (body.output)
    return {
      response: oneCell([output(body.output)]),
      finish_reason: body.incomplete_details?.reason ?? body.status,
    };
  return { response: oneCell(body.data.map((item) => item.embedding)) };
}

const said = ({ message, text }) =>
  message?.tool_calls?.length ? message.tool_calls : (message?.content ?? text);

function output(items) {
  const calls = items.filter(({ type }) => type === "function_call");
  const parts = items.filter(({ type }) => type === "message").flatMap(({ content }) => content);
  return calls.length ? calls : parts.map(({ text }) => text ?? "").join("");
}

const oneCell = (values) => cellText(values.length === 1 ? values[0] : values);
