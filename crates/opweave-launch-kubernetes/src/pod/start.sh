# shellcheck shell=sh disable=SC2154,SC2317 # it shares variables and functions with the start-up program
# The start-up program in a pod. It follows opweave-backend's, and once.sh or again.sh follows it.
#   ow_first_line  begins the log, so that a reader can tell that the kubelet has rotated it
#   ow_program     is the role's program
#   ow_workdir     is the folder to start in, if the job brings its code
# What it leaves in the result file is read by `state/end.rs`.

ow_report=$OPWEAVE_RESULT_FILE

# ow_quit CODE WORDS
ow_quit() {
  printf 'opweave: %s' "$2" >"$ow_report"
  exit "$1"
}

ow_fetch() {
  if [ -z "$OPWEAVE_CODE_URL" ]; then
    cat /.opweave-archive/part-*
  elif command -v curl >/dev/null; then
    curl -fsS --speed-limit 1 --speed-time 60 "$OPWEAVE_CODE_URL"
  elif command -v python3 >/dev/null; then
    python3 -Ic 'import os,shutil,sys,urllib.request as r;shutil.copyfileobj(r.urlopen(os.environ["OPWEAVE_CODE_URL"],timeout=60),sys.stdout.buffer)'
  else
    wget -qO- "$OPWEAVE_CODE_URL"
  fi
}

echo "$ow_first_line"
if [ -n "$ow_workdir" ]; then
  cd "$OPWEAVE_CODE" || exit
  command -v tar >/dev/null || ow_quit 127 'no program tar'
  ow_pause=1
  until ow_fetch | tar -xzof -; do
    [ $ow_pause -lt 8 ] || ow_quit 1 'no code'
    sleep $((ow_pause *= 2))
  done
  chmod -R go-w . 2>/dev/null
  unset OPWEAVE_CODE_URL
  cd "$ow_workdir" || exit 126
fi
case $ow_program in
  */*) [ -f "$ow_program" ] && [ -x "$ow_program" ] ;;
  *) command -v -- "$ow_program" >/dev/null ;;
esac || ow_quit 127 "no program $ow_program"
