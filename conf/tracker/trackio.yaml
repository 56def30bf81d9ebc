# TRACKIO_SPACE_ID and its other variables apply.
name: trackio
project: exp
url: null # of a server of your own; null is a database in the run's folder
