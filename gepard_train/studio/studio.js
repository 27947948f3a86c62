// The page's address, proofreading from the keyboard, the waveform's cursor, and a microphone that is left alone.
(() => {
  const find = (selector) => document.querySelector(selector);
  const player = () => find("#player audio");
  // A browser refuses to play before the user has touched the page. The player's own button then still works.
  const play = () => player()?.play().catch(() => {});

  // As the page was opened. Gradio selects the first screen while it draws, and that changes the address.
  const opened = new URLSearchParams(location.search);

  function addressWith(keys) {
    const address = new URL(location);
    for (const [key, value] of Object.entries(keys)) if (value) address.searchParams.set(key, value);
    return address;
  }

  window.studio = {
    asked: (key) => opened.get(key) ?? "",
    note: (key, value) => history.replaceState(null, "", addressWith({ [key]: value })),
    open(voice, screen) {
      if (voice && voice !== new URLSearchParams(location.search).get("voice")) location.assign(addressWith({ voice, screen }));
    },
    show(screen) {
      studio.note("screen", screen);
      for (const audio of document.querySelectorAll("audio")) audio.pause();
    },
    // After each move to a clip. The page is drawn a moment after the event that brings it.
    begin: (plays = true) => setTimeout(() => {
      // If the user has gone to another field meanwhile, its Enter must not approve this clip.
      const isElsewhere = document.activeElement?.closest("#search, #voices");
      if (matchMedia("(hover: hover)").matches && !isElsewhere) find("#transcript textarea")?.focus({ preventScroll: true });
      if (plays && player()?.offsetParent) play();
    }, 100),
  };

  function actionOf(event) {
    const key = (event.ctrlKey ? "Ctrl+" : "") + (event.altKey ? "Alt+" : "") + event.key;
    // Elsewhere, Enter belongs to the field or the button that has the focus.
    if (key === "Enter") return event.target.closest("#transcript, #speaker") || event.target === document.body ? "keep" : null;
    return { Escape: "play", "Ctrl+d": "drop", "Ctrl+u": "undo", "Alt+ArrowUp": "back", "Alt+ArrowDown": "forward" }[key];
  }

  document.addEventListener("keydown", (event) => {
    const action = find("#keep")?.offsetParent && !event.isComposing && actionOf(event);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    // A key that is held down would approve or drop clips that no one has heard.
    if (event.repeat && action !== "back" && action !== "forward") return;
    if (action !== "play") find(`#${action}`).click();
    else if (player()?.paused) play();
    else player()?.pause();
  }, true);

  document.addEventListener("click", (event) => {
    const box = event.target.closest?.(".waveform")?.getBoundingClientRect();
    if (!box || !player().duration) return;
    player().currentTime = player().duration * (event.clientX - box.left) / box.width;
    play();
  });

  function moveCursor() {
    const audio = player();
    if (!audio) return;
    find(".waveform i").style.left = `${100 * audio.currentTime / audio.duration || 0}%`;
    if (!audio.paused) requestAnimationFrame(moveCursor);
  }
  for (const name of ["play", "seeked", "loadedmetadata"]) document.addEventListener(name, moveCursor, true);

  // Browsers tune a microphone for calls, and a model would learn the artefacts of their noise removal.
  const devices = navigator.mediaDevices;
  if (devices) {
    const open = devices.getUserMedia.bind(devices);
    const raw = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
    devices.getUserMedia = (wanted) => open({ ...wanted, audio: wanted.audio && { ...wanted.audio, ...raw } });
  }
})();
