"""The four screens. Each lays out its controls, and turns what they hold into calls."""
