# shellcheck shell=sh disable=SC2006
# The container's command. Its argument is the rest of the script, compressed to fit in what ECS takes.
trap : USR1 USR2
ow_script=`{ echo "$1" | base64 -d | gzip -d; } 2>/dev/null`
[ "$ow_script" ] || ow_script=`echo "$1" | python3 -Ic 'import base64,gzip,sys;sys.stdout.buffer.write(gzip.decompress(base64.b64decode(input())))' 2>/dev/null`
eval "${ow_script:-echo opweave: the image needs gzip and base64, or python3; exit 127}"
