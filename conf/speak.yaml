checkpoint: nineninesix/gepard-1.0
