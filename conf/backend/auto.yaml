name: auto
among: null # names, with spaces between; unset: all but naive
again: false # measure anew
