"use strict";
const RATE = 22050;
const element = id => document.getElementById(id);
let current = null;

function show(message, isProblem = false) {
  element("status").textContent = message;
  element("status").className = isProblem ? "problem" : "";
}

async function call(path, options = {}) {
  const key = element("key").value;
  const response = await fetch(path, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
  if (response.ok) return response;
  if (response.status === 401) {
    element("key-field").hidden = false;
    throw new Error("Enter this server's API key.");
  }
  throw new Error((await response.json()).message);
}

async function listVoices(chosen = "default") {
  const {data} = await (await call("voices")).json();
  element("voice").replaceChildren(...data.map(voice => new Option(voice.name, voice.id, false, voice.id === chosen)));
  show("");
}

async function clone() {
  const [file] = element("clip").files, form = new FormData();
  if (!file) return;
  form.append("clip", file);
  form.append("name", file.name.replace(/\.\w+$/, ""));
  element("clip").value = "";
  show("Listening to the recording…");
  const voice = await (await call("voices/clone", {method: "POST", body: form})).json();
  await listVoices(voice.id);
  show(`Added the voice ${voice.name}.`);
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
  element("stop").disabled = true;
}

async function speak() {
  stop();
  const speech = current = {request: new AbortController(), audio: new AudioContext({sampleRate: RATE}), next: 0};
  const replay = element("replay"), parts = [], began = performance.now();
  const output_format = {container: "raw", encoding: "pcm_s16le", sample_rate: RATE};
  const body = JSON.stringify({transcript: element("text").value, voice: element("voice").value || "default", output_format});
  let firstAudio, last;
  replay.pause();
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
      last.onended = () => { if (current === speech) element("stop").disabled = true; };
      show(`${(size / 2 / RATE).toFixed(1)} s of speech. First audio after ${firstAudio} ms.${warning}`, event.capped);
    }
  }
}

const reporting = action => () => action().catch(error => {
  if (error.name === "AbortError") return;
  stop();
  show(error.message, true);
});
element("speak").onclick = reporting(speak);
element("stop").onclick = () => { stop(); show("Stopped."); };
element("clip").onchange = reporting(clone);
element("key").onchange = reporting(() => listVoices());
reporting(() => listVoices())();
