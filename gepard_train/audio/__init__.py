"""Reading audio, the two codecs, speech recognition and speaker similarity."""
