"""The browser app: a front door to the stages and to ordinary run folders, with no logic of its own."""
