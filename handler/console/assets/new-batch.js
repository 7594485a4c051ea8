// The form that turns a file into a batch.

import { post, randomId, upload } from "./api.js";
import { showNewBatch } from "./batch-list.js";
import { cellText } from "./columns.js";
import { byId, counted, element, labelledLine, optionsOf, reporting } from "./dom.js";
import { batchLine, CHAT, hasOwnPrompt } from "./prompts.js";
import { readInput } from "./reading.js";
import { parseTemplate } from "./template.js";

const PREVIEWED_ROWS = 3;
const PREVIEWED_CHARACTERS = 2000;
const [form, picker, drop, template, alert, start] = [
  "batch-form",
  "file",
  "drop",
  "template",
  "batch-error",
  "start",
].map(byId);
const invitation = [byId("file-name").textContent, byId("file-facts").textContent];
let chosen = null; // the file, which may still be being read
let input = null;
let uploaded = null; // kept, so that a retry after a lost reply does not create a second batch

async function choose(file) {
  [chosen, input, uploaded] = [file, null, null];
  showInput();
  await reporting(alert, async () => {
    const read = await readInput(file);
    if (chosen === file) input = read;
  });
  if (chosen === file) showInput();
  if (input) await preview();
}

function showInput() {
  const hasRows = Boolean(input && !input.ready);
  const facts = [
    hasRows && counted(input.rows.length, "row"),
    ...(input?.facts ?? ["Drop or choose another file"]),
  ];
  [byId("file-name").textContent, byId("file-facts").textContent] = chosen
    ? [chosen.name, facts.filter(Boolean).join(" · ")]
    : invitation;
  drop.classList.toggle("filled", Boolean(chosen));
  byId("recipe").hidden = !hasRows;
  byId("launch").hidden = !input;
  byId("preview").replaceChildren();
  if (!hasRows) return;
  const { fields } = input.rows[0];
  byId("columns").replaceChildren(...[...fields.keys()].map(columnButton));
  template.placeholder = hasOwnPrompt(fields)
    ? "Leave empty to use each row's own prompt"
    : `Summarise: {${[...fields.keys()].at(-1) ?? "column"}}`;
}

function columnButton(name) {
  const onclick = () => {
    template.setRangeText(`{${name}}`, template.selectionStart, template.selectionEnd, "end");
    template.focus();
    form.oninput();
  };
  return element("button", { type: "button", onclick }, `{${name}}`);
}

const recipe = () => ({
  template: template.value.trim() ? parseTemplate(template.value) : null,
  isJson: input.isJson,
  ...optionsOf(form),
});

function preview() {
  byId("preview").replaceChildren();
  start.disabled = true;
  return reporting(alert, () => {
    if (!input.ready && !template.value.trim() && !hasOwnPrompt(input.rows[0].fields)) return;
    const lineOf = input.ready
      ? ({ fields }) => Object.fromEntries(fields)
      : (row, index) => batchLine(row, index, recipe());
    const lines = input.rows.slice(0, PREVIEWED_ROWS).map(lineOf);
    byId("preview").append(
      ...lines.map(({ custom_id, body }) => labelledLine(cellText(custom_id), promptText(body))),
    );
    start.disabled = false;
  });
}

function promptText(body) {
  const messages = Array.isArray(body?.messages) ? body.messages : [{ content: body?.prompt ?? body?.input }];
  const text = messages
    .map((each) => (messages.length > 1 ? `${cellText(each?.role)}: ` : "") + cellText(each?.content))
    .join("\n");
  if (!text) return "(Empty. This line will fail.)";
  return text.length > PREVIEWED_CHARACTERS ? `${text.slice(0, PREVIEWED_CHARACTERS)}…` : text;
}

/** Each line also holds its row's cells. The server ignores them; a download puts the replies beside them. */
function requests() {
  const chosenRecipe = recipe();
  const firstLines = new Map();
  const lines = input.rows.map((row, index) => {
    const line = batchLine(row, index, chosenRecipe);
    if (firstLines.has(line.custom_id))
      throw new Error(`Line ${row.line} repeats the custom_id of line ${firstLines.get(line.custom_id)}.`);
    firstLines.set(line.custom_id, row.line);
    return `${JSON.stringify({ ...line, cells: [...row.fields].map(([name, value]) => [name, cellText(value)]) })}\n`;
  });
  return new Blob(lines);
}

async function launch() {
  const name = [...chosen.name].slice(0, 255).join("");
  const endpoint = (input.ready && cellText(input.rows[0].fields.get("url"))) || CHAT;
  const showShare = (share) => (byId("uploaded").value = share);
  uploaded ??= {
    key: randomId(),
    id: await upload(input.ready ?? requests(), input.ready ? name : `${name}.jsonl`, showShare),
  };
  const order = { input_file_id: uploaded.id, endpoint, completion_window: "24h", metadata: { name } };
  const batch = await post("batches", order, { "idempotency-key": uploaded.key });
  chosen = input = uploaded = null;
  showInput();
  await showNewBatch(batch);
}

function setBusy(isBusy) {
  byId("uploaded").hidden = !isBusy;
  for (const control of form.elements) control.disabled = isBusy;
  window.onbeforeunload = isBusy ? (event) => event.preventDefault() : null;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  setBusy(true);
  await reporting(alert, launch);
  setBusy(false);
  if (input) start.focus();
};

form.oninput = (event) => {
  if (event?.target === picker || !input) return;
  uploaded = null;
  preview();
};

picker.onchange = () => {
  if (picker.files.length) choose(picker.files[0]);
  picker.value = ""; // so that the same file can be chosen again after it is fixed
};

// Accept a file dropped anywhere on the page. The browser would otherwise leave the page to show it.
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  drop.classList.add("over");
};
document.ondragleave = () => drop.classList.remove("over");
document.ondrop = (event) => {
  const { files } = event.dataTransfer;
  drop.classList.remove("over");
  if (!files.length) return;
  event.preventDefault();
  if (files.length > 1) alert.textContent = "Drop one file at a time.";
  else if (!picker.disabled) choose(files[0]);
};
