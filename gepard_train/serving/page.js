"use strict";
const RATE = 22050;
const element = id => document.getElementById(id);
let current = null, voices = [];

function show(message, isProblem = false) {
  element("status").textContent = message;
  element("status").className = isProblem ? "problem" : "";
}

async function call(path, options = {}) {
  const key = element("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("That API key is wrong.");  // No header could hold it.
  const response = await fetch(path, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
  if (response.ok) return response;
  if (response.status === 401) {
    element("key-field").hidden = false;
    throw new Error(key ? "That API key is wrong." : "Enter this server's API key.");
  }
  const {message} = await response.json().catch(() => ({}));
  // A message starts with the name of the request's field, which means nothing on this page.
  const plain = message?.replace(/^transcript: ./, start => start.at(-1).toUpperCase());
  throw new Error(plain ?? `The server answered with error ${response.status}.`);
}

const chosenVoice = () => voices.find(voice => voice.id === element("voice").value);
const pathOf = voice => `voices/${encodeURIComponent(voice.id)}`;

function describe(voice) {
  if (!voice.is_owner) return voice.name;
  const isShared = voices.some(other => other !== voice && other.name === voice.name);
  const uploaded = new Date(voice.created_at).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});
  return `${voice.name} (uploaded ${uploaded}${isShared ? `, ${voice.id.slice(-4)}` : ""})`;
}

function showChosen() {
  element("editing").hidden = !chosenVoice()?.is_owner;
  element("name").value = chosenVoice()?.name ?? "";
}

async function listVoices(chosen) {
  ({data: voices} = await (await call("voices")).json());
  const wanted = chosen ?? element("voice").value;
  element("voice").replaceChildren(...voices.map(voice => new Option(describe(voice), voice.id, false, voice.id === wanted)));
  if (chosen || element("voice").value !== wanted) showChosen();
}

// Another tab or a client may have changed the voices. Nothing is said or done in a voice that the user did not choose.
async function catchUp() {
  const before = chosenVoice(), isUntouched = element("name").value === before?.name;
  await listVoices();
  if (before && !voices.some(voice => voice.id === before.id)) {
    throw new Error(`The voice ${before.name} has been removed. The default voice is chosen now.`);
  }
  if (isUntouched && element("name").value === before.name) showChosen();
}

function unusedName(wanted) {
  let name = wanted;
  for (let number = 2; voices.some(voice => voice.name === name); number++) name = `${wanted} ${number}`;
  return name;
}

async function clone() {
  const [file] = element("clip").files, form = new FormData();
  if (!file) return;
  element("clip").value = "";
  await listVoices();
  const name = unusedName(file.name.replace(/\.\w+$/, "") || "voice");
  form.append("clip", file);
  form.append("name", name);
  form.append("keep_existing", "true");
  show("Listening to the recording…");
  const voice = await (await call("voices/clone", {method: "POST", body: form})).json();
  const isKnown = voices.some(known => known.id === voice.id);
  await listVoices(voice.id);
  show(isKnown ? `That recording is already the voice ${voice.name}.` : `Added the voice ${name}.`);
}

async function rename() {
  const name = element("name").value.trim();
  await catchUp();
  const voice = chosenVoice();
  if (!name) throw new Error("Type a name for the voice.");
  if (voices.some(other => other !== voice && other.name === name)) throw new Error(`Another voice is named ${name}.`);
  await call(pathOf(voice), {method: "PATCH", body: JSON.stringify({name})});
  await listVoices(voice.id);
  show(`Renamed the voice to ${name}.`);
}

async function remove() {
  await catchUp();
  const voice = chosenVoice();
  if (!confirm(`Remove the voice ${voice.name}? Only uploading its recording again brings it back.`)) return;
  await call(pathOf(voice), {method: "DELETE"});
  await listVoices("default");
  show(`Removed the voice ${voice.name}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const messages = (rest + part.value).split("\n\n");
    rest = messages.pop();
    for (const message of messages) yield JSON.parse(message.slice("data: ".length));
  }
}

function play(speech, bytes) {
  const samples = Float32Array.from(new Int16Array(bytes.buffer), sample => sample / 32768);
  const buffer = speech.audio.createBuffer(1, samples.length, RATE), source = speech.audio.createBufferSource();
  buffer.copyToChannel(samples, 0);
  source.buffer = buffer;
  source.connect(speech.audio.destination);
  // Counted in samples, because a chunk that starts between two of them clicks.
  speech.next = Math.max(speech.next, Math.ceil((speech.audio.currentTime + 0.02) * RATE));
  source.start(speech.next / RATE);
  speech.next += samples.length;
  return source;
}

function wav(parts, size) {
  const numbers = (...values) => new Uint32Array(values), pairs = (...values) => new Uint16Array(values);
  const layout = [numbers(16), pairs(1, 1), numbers(RATE, 2 * RATE), pairs(2, 16)];
  return new Blob(["RIFF", numbers(size + 36), "WAVEfmt ", ...layout, "data", numbers(size), ...parts], {type: "audio/wav"});
}

function stop() {
  current?.request.abort();
  current?.audio.close();
  current = null;
  element("replay").pause();
  element("stop").disabled = true;
}

async function speak() {
  stop();
  const speech = current = {request: new AbortController(), audio: new AudioContext({sampleRate: RATE}), next: 0};
  const replay = element("replay"), parts = [];
  await catchUp();
  const output_format = {container: "raw", encoding: "pcm_s16le", sample_rate: RATE};
  const began = performance.now();
  const body = JSON.stringify({transcript: element("text").value, voice: element("voice").value || "default", output_format});
  let firstAudio, last;
  replay.hidden = true;
  element("stop").disabled = false;
  show("Speaking…");
  for await (const event of events(await call("tts/sse", {method: "POST", body, signal: speech.request.signal}))) {
    if (event.type === "error") throw new Error(event.message);
    if (event.type === "chunk") {
      firstAudio ??= Math.round(performance.now() - began);
      parts.push(Uint8Array.from(atob(event.data), character => character.charCodeAt(0)));
      last = play(speech, parts.at(-1));
    } else {
      const size = parts.reduce((sum, part) => sum + part.length, 0);
      const warning = event.capped ? " The model did not stop by itself, and was cut off." : "";
      URL.revokeObjectURL(replay.src);
      replay.src = URL.createObjectURL(wav(parts, size));
      replay.hidden = false;
      last.onended = () => { if (current === speech) element("stop").disabled = replay.paused; };
      show(`${(size / 2 / RATE).toFixed(1)} s of speech. First audio after ${firstAudio} ms.${warning}`, event.capped);
    }
  }
}

const reporting = action => () => action().catch(error => {
  if (error.name === "AbortError") return;
  stop();
  // That is how fetch reports a connection that failed or broke off.
  show(error instanceof TypeError ? "The server cannot be reached. Check that it is still running." : error.message, true);
});
element("speak").onclick = reporting(speak);
element("stop").onclick = () => { stop(); show("Stopped."); };
element("replay").onplay = () => {
  // The stream may still be playing, and the two would talk over each other.
  current?.audio.close();
  current = null;
  element("stop").disabled = false;
};
element("replay").onended = () => { element("stop").disabled = true; };
element("voice").onchange = showChosen;
element("rename").onclick = reporting(rename);
element("remove").onclick = reporting(remove);
element("clip").onchange = reporting(clone);
element("name").onkeydown = event => { if (event.key === "Enter" && !event.isComposing) element("rename").click(); };
element("text").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("speak").click();
};
element("key").onchange = reporting(async () => { await listVoices(); show(""); });
window.onfocus = reporting(catchUp);
reporting(listVoices)();
