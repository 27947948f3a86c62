listen:
  limit: 24
