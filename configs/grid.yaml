# A baseline that keeps an evenly spaced half of the image tokens, from the first layer on.
version: 1
method: grid
keep: 0.5
