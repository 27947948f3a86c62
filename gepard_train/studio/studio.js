// Proofreading from the keyboard, the waveform's cursor, and a microphone that the browser leaves alone.
(() => {
  const find = (selector) => document.querySelector(selector);
  const player = () => find("#player audio");
  // A browser refuses to play before the user has touched the page. The player's own button then still works.
  const play = () => player()?.play().catch(() => {});

  window.studio = {
    // After each move to a clip. The page is drawn a moment after the event that brings it.
    begin: () => setTimeout(() => {
      // If a search has begun meanwhile, its Enter must not approve this clip.
      const isSearching = document.activeElement?.closest("#search");
      if (matchMedia("(hover: hover)").matches && !isSearching) find("#transcript textarea")?.focus({ preventScroll: true });
      play();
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
