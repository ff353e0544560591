// Text from the model, the server or the user enters the page only through textContent.
// Addresses are relative, so that the page works behind a proxy's prefix.

const byId = (id) => document.getElementById(id);
const chat = byId("chat");

let messages = [];
let apiKey = "";
let running = null; // the AbortController of the turn in progress

function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
    throw new Error(apiKey ? "That API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer's end.");
}

/** One answer, with its figures. */
class Answer {
  content = ""; // without any reasoning
  tokens = 0;
  seconds = 0; // after the first token, so that a cached prompt favours neither side
  #first = null;
  #drafts = null;
  #ending = "";
  #counts = new Map(); // tokens by drafter

  constructor(parent, title) {
    const card = add(parent, "section", "answer");
    if (title) add(card, "h2", "", title);
    this.text = add(card, "p", "text");
    this.legend = add(card, "p", "legend");
    this.figures = add(card, "p", "figures", "Waiting…");
  }

  async stream(request, signal) {
    const started = performance.now();
    const body = JSON.stringify(request);
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    for await (const chunk of chunksOf(response)) {
      const follows = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 60;
      this.#read(chunk, (performance.now() - started) / 1000);
      this.#showFigures();
      if (follows) chat.scrollTop = chat.scrollHeight;
    }
  }

  markStopped() {
    if (!this.#ending) this.figures.textContent = "Stopped";
  }

  #read(chunk, now) {
    this.#drafts = chunk.metrics?.speculative_decoding ?? this.#drafts;
    const choice = chunk.choices[0];
    if (!choice?.token_ids) return;
    this.content += choice.delta.content ?? "";
    this.tokens += choice.token_ids.length;
    this.#first ??= { at: now, tokens: this.tokens };
    this.seconds = now - this.#first.at;
    this.#ending = choice.finish_reason;
    for (const { text, drafter } of choice.drafters) {
      const span = add(this.text, "span", "", text);
      if (!drafter) continue;
      span.dataset.drafter = span.title = drafter;
      this.#counts.set(drafter, (this.#counts.get(drafter) ?? 0) + 1);
    }
  }

  #showFigures() {
    if (!this.#first) return;
    this.legend.replaceChildren();
    for (const [drafter, count] of this.#counts) {
      add(this.legend, "span", "", `${drafter} ${count}`).dataset.drafter = drafter;
    }
    const parts = [`${this.tokens} tokens in ${this.seconds.toFixed(2)} s`];
    const timed = this.tokens - this.#first.tokens;
    if (timed && this.seconds) parts.push(`${(timed / this.seconds).toFixed(1)} tokens/s`);
    if (this.#drafts?.num_draft_tokens) {
      parts.push(`${Math.round(100 * this.#drafts.draft_acceptance_rate)}% of drafts accepted`);
    }
    parts.push(`first token after ${this.#first.at.toFixed(2)} s`);
    if (this.#ending === "length") parts.push("cut at the token limit");
    this.figures.textContent = parts.join(" · ");
  }
}

function requestFor(question) {
  for (const id of ["temperature", "max-tokens"]) {
    const { validationMessage, labels } = byId(id);
    if (validationMessage) throw new Error(`${labels[0].textContent.trim()}: ${validationMessage}`);
  }
  const system = byId("system").value.trim();
  const schema = byId("schema").value.trim();
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages, question],
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31), // both sides of a comparison sample alike
    structured_outputs: schema ? { json: schema } : null,
    stream: true,
    return_token_ids: true,
    return_drafters: true,
  };
}

function showVerdict(turn, off, on) {
  const same = off.text.textContent === on.text.textContent;
  const times = `${off.seconds.toFixed(2)} s off, ${on.seconds.toFixed(2)} s on`;
  const ratio = off.seconds && on.seconds ? `: ${(off.seconds / on.seconds).toFixed(2)}× the speed` : "";
  const text = `${same ? "The texts are identical" : "The texts differ"}. ${times}${ratio}.`;
  add(turn, "p", same ? "verdict" : "verdict differs", text).scrollIntoView();
  return text;
}

async function ask(compares) {
  const question = { role: "user", content: byId("prompt").value };
  if (running || !question.content.trim()) return;
  const conversation = messages;
  const turn = add(chat, "article", "turn");
  add(turn, "p", "question", question.content);
  const cards = add(turn, "div", "answers");
  const off = compares ? new Answer(cards, "Speculation off") : null;
  const on = new Answer(cards, compares ? "Speculation on" : "");
  byId("prompt").value = byId("error").textContent = "";
  byId("prompt").focus();
  turn.scrollIntoView(false);
  setRunning(new AbortController());
  try {
    const request = requestFor(question);
    // On goes first, or drafters that learn across requests would have seen the answer.
    await on.stream(request, running.signal);
    await off?.stream({ ...request, num_speculative_tokens: 0 }, running.signal);
    byId("announcement").textContent = off ? showVerdict(turn, off, on) : on.content;
  } catch (error) {
    if (error.name !== "AbortError") byId("error").textContent = error.message;
    off?.markStopped();
    on.markStopped();
  }
  if (on.tokens) {
    conversation.push(question, { role: "assistant", content: on.content });
  } else {
    turn.remove();
    byId("prompt").value ||= question.content;
  }
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  byId("send").disabled = byId("compare").disabled = Boolean(running);
}

async function connect() {
  try {
    const { model } = await (await call("v1/capabilities")).json();
    byId("model").textContent = `${model.names[0]} · ${model.weights}`;
    byId("error").textContent = "";
    byId("key-form").hidden = true;
    byId("prompt").focus();
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim();
  connect();
});
byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  ask(false);
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(event.ctrlKey || event.metaKey);
});
byId("compare").addEventListener("click", () => ask(true));
byId("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  chat.replaceChildren(byId("welcome"));
  byId("prompt").focus();
});

connect();
