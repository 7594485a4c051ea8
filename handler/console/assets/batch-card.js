// The card that shows one batch in the list: its progress, failed lines and buttons.

import { post, randomId } from "./api.js";
import { byId, counted, labelledLine, reporting, setText } from "./dom.js";
import { saveCsv, saveJsonl } from "./downloads.js";
import { answerOf, failedRows } from "./results.js";

const MOST_FAILURES_SHOWN = 100;
const ENDED = ["completed", "failed", "expired", "cancelled"];
const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export class BatchCard {
  #batch;
  #parts;
  #retryKey = randomId();

  constructor(id, onRetry) {
    this.node = Object.assign(byId("batch-card").content.firstElementChild.cloneNode(true), { id });
    const parts = [...this.node.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
    this.#parts = Object.fromEntries(parts);
    this.#onClick("csv", async () => setText(this.#parts.note, await saveCsv(this.#batch)));
    this.#onClick("jsonl", () => saveJsonl(this.#batch, { failed: false }));
    this.#onClick("errors", () => saveJsonl(this.#batch, { failed: true }));
    this.#onClick("retry", async () =>
      onRetry(await post(`batches/${id}/retry`, {}, { "idempotency-key": this.#retryKey })),
    );
    this.#onClick("cancel", async () => {
      if (!confirm("Cancel this batch? The lines that have finished are kept.")) return;
      this.show(await post(`batches/${id}/cancel`));
    });
    this.#parts.failures.ontoggle = () => this.#listFailures();
  }

  get isOpen() {
    return !ENDED.includes(this.#batch.status);
  }

  show(batch) {
    if (this.#batch && !this.isOpen) return; // an ended batch never changes, so this reply is stale
    this.#batch = batch;
    const { total, completed, failed } = batch.request_counts;
    const status = batch.status[0].toUpperCase() + batch.status.slice(1).replace("_", " ");
    const counts = [`${completed.toLocaleString("en")} of ${counted(total, "line")} answered`];
    if (batch.usage) counts.push(counted(batch.usage.total_tokens, "token"));
    this.node.dataset.status = batch.status;
    Object.assign(this.#parts.progress, {
      max: total || 1,
      value: completed + (batch.status === "completed" || this.isOpen ? failed : 0),
    });
    this.#setTexts({
      id: batch.id,
      name: batch.metadata?.name || batch.endpoint,
      status,
      counts: total ? counts.join(" · ") : this.isOpen ? "Waiting for a worker" : "Nothing ran",
      when: WHEN.format(batch.created_at * 1000),
      "failures-title": batch.errors ? "Why the file was refused" : counted(failed, "failed line"),
    });
    this.#showOnly({
      csv: completed + failed,
      jsonl: completed,
      retry: batch.error_file_id,
      cancel: ["validating", "in_progress"].includes(batch.status),
      failures: failed || batch.errors,
      errors: failed,
    });
    if (batch.errors) this.#parts.failures.open = true;
    if (!this.isOpen) this.#listFailures();
  }

  #setTexts(texts) {
    for (const [name, text] of Object.entries(texts)) setText(this.#parts[name], text);
  }

  #showOnly(wanted) {
    for (const [name, isWanted] of Object.entries(wanted)) {
      if (!isWanted && this.#parts[name] === document.activeElement) this.node.focus();
      this.#parts[name].hidden = !isWanted;
    }
  }

  #onClick(name, action) {
    const button = this.#parts[name];
    button.onclick = async () => {
      if (button.ariaBusy === "true") return;
      button.ariaBusy = "true"; // `disabled` would drop the keyboard's focus
      await reporting(this.#parts.error, action);
      button.ariaBusy = "false";
    };
  }

  #listFailures() {
    if (!this.#parts.failures.open) return;
    const batch = this.#batch;
    reporting(this.#parts.error, async () => {
      const lines = (batch.errors?.data ?? []).map(({ line, message }) =>
        labelledLine(line ? `line ${line}` : "file", message),
      );
      for await (const row of batch.errors ? [] : failedRows(batch)) {
        if (lines.length === MOST_FAILURES_SHOWN) {
          lines.push(labelledLine("…", "Download the failed lines to see the rest."));
          break;
        }
        lines.push(labelledLine(row.custom_id, answerOf(row).error));
      }
      if (batch === this.#batch || this.isOpen) this.#parts.lines.replaceChildren(...lines);
    });
  }
}
