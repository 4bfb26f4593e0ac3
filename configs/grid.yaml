# A control: half of the image tokens, evenly spaced, from the first layer.
version: 1
method: grid
keep: 0.5
