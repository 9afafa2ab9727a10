# shellcheck shell=sh disable=SC2006
# The command of a container whose job brings its code. Its argument is fetch.py.
trap : USR1 USR2
command -v python3 >/dev/null || { echo "opweave: the image needs python3 to fetch the code"; exit 127; }
OPWEAVE_CODE=`mktemp -d 2>/dev/null || mktemp -d /dev/shm/.opweave-XXXXXX` || exit
export OPWEAVE_CODE
ow_script=`python3 -Ic "$1"` || exit
unset OPWEAVE_FETCH
eval "$ow_script"
