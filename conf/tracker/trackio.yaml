# Trackio. `TRACKIO_SPACE_ID` and its other variables apply.
name: trackio
project: exp
url: null
