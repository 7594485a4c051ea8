// Turns a row into an OpenAI batch line, by the same rules as batch/tables/requests.py and recipe.py.

import { cellOf, cellText, columnKey, findColumn, listNames } from "./columns.js";
import { isBatchLine, isObject, parseJson } from "./reading.js";
import { BRACE_ADVICE, fillTemplate } from "./template.js";

export const CHAT = "/v1/chat/completions";

// The request fields that a plain JSON row may set. Its other keys, such as a label, are data.
export const REQUEST_FIELDS = new Set(
  `add_generation_prompt best_of chat_template_kwargs echo frequency_penalty function_call functions
   ignore_eos logit_bias logprobs max_completion_tokens max_tokens min_p model n no_repeat_ngram_size
   parallel_tool_calls presence_penalty reasoning_effort repetition_penalty response_format seed stop
   structured_outputs temperature tool_choice tools top_k top_logprobs top_p typical_p`.split(/\s+/),
);

/** `index` counts rows from 0. A row's own fields take precedence over the form's options. */
export function batchLine(row, index, { template, system, settings, isJson }) {
  if (isJson && isBatchLine(row.fields))
    throw new Error(`Line ${row.line} is an OpenAI batch line. Those need a JSONL file of their own.`);
  const own = isJson ? ownFields(row.fields, template) : new Map();
  const messages = template ? fromTemplate(row, template) : fromColumns(row);
  const body = { ...settings, ...Object.fromEntries([...own].filter(([key]) => REQUEST_FIELDS.has(key))) };
  if (own.has("max_completion_tokens") && !own.has("max_tokens")) delete body.max_tokens;
  body.messages = withSystem(withSystem(messages, own.get("system")), system);
  const id = cellText(cellOf(row.fields, "custom_id"));
  return { custom_id: id.trim() ? id : `row-${index + 1}`, method: "POST", url: CHAT, body };
}

function fromTemplate({ line, fields }, template) {
  const values = template.columns.map((name) => {
    const column = findColumn(fields, name);
    if (column !== undefined) return cellText(fields.get(column));
    throw new Error(
      `The template uses {${name}}, but line ${line} has no such column. Its columns are ${listNames(fields.keys())}. ${BRACE_ADVICE}`,
    );
  });
  return values.some((value) => value.trim()) ? ask(fillTemplate(template, values)) : [];
}

export const hasOwnPrompt = (fields) => ["prompt", "messages"].some((name) => findColumn(fields, name));

function fromColumns({ line, fields }) {
  if (!hasOwnPrompt(fields))
    throw new Error(
      `Line ${line} has no "prompt" or "messages". Write a template that names the columns to use.`,
    );
  const prompt = cellOf(fields, "prompt");
  let messages = cellOf(fields, "messages");
  if (typeof messages === "string")
    messages = messages.trim() ? parseJson(messages, `"messages" on line ${line}`) : null;
  if (Array.isArray(messages)) return messages;
  if (Array.isArray(prompt) && prompt.every(isObject)) return prompt;
  if (messages != null || Array.isArray(prompt) || isObject(prompt)) {
    throw new Error(`On line ${line}, "messages" must be a JSON list of messages, or "prompt" must be text.`);
  }
  return ask(cellText(prompt));
}

/** A key that the template uses is data, even if it is called `temperature`. */
function ownFields(fields, template) {
  const used = (template?.columns ?? []).map((name) => findColumn(fields, name));
  const own = [...fields].filter(([key, value]) => !used.includes(key) && value !== null);
  return new Map(own.map(([key, value]) => [columnKey(key), value]));
}

function withSystem(messages, system) {
  const isNeeded =
    messages.length && !messages.some((message) => ["system", "developer"].includes(message?.role));
  return isNeeded && system && typeof system === "string"
    ? [{ role: "system", content: system }, ...messages]
    : messages;
}

/** A row with an empty prompt gets no messages, so it stays in the batch and only that line fails. */
const ask = (prompt) => (prompt.trim() ? [{ role: "user", content: prompt }] : []);
