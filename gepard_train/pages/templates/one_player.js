// A player that starts pauses the others.
document.addEventListener("play", ({target}) => {
  for (const other of document.querySelectorAll("audio")) if (other !== target) other.pause();
}, true);
