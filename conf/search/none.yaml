# Every job of a sweep runs to its end.
name: null
