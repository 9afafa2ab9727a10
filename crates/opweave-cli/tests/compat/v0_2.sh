# Uses the commands and flags that release 0.2 adds, and checks exit codes and the data on stdout.
set -euxo pipefail

# exits CODE COMMAND...
exits() {
  local code=0
  "${@:2}" || code=$?
  [ "$code" = "$1" ]
}

# has TEXT...: stdin holds each, whatever its layout.
has() {
  local text
  text=$(tr -d ' \n')
  for part in "$@"; do [[ $text == *"$part"* ]]; done
}

# Code, workers and restarts.
mkdir project
echo 'echo "<$RANK/$WORLD_SIZE,$GROUP_RANK,$LOCAL_RANK>" *' >project/train.sh
touch project/data.bin project/built.so
printf '*.bin\n*.so\n' >project/.gitignore
echo '!built.so' >project/.opweaveignore
opweave -v run --name shipped --code project -n 2 --workers 2 --requeue 1 --stall-timeout 00:10:00 -- sh train.sh |
  has '[3]<3/4,1,1>built.sotrain.sh'
rm -r project
opweave rerun shipped | has '[0]<0/4,0,0>built.sotrain.sh'
opweave remove --folder 'shipp*'
CUDA_VISIBLE_DEVICES=4,5 opweave run --gpus 2 --workers gpus -- printenv LOCAL_WORLD_SIZE | has '[1]2'
opweave run --name twice --retries 1 -- sh -c 'echo first; echo try $OPWEAVE_ATTEMPT; [ $OPWEAVE_ATTEMPT = 2 ]'
[ "$(opweave logs twice --attempt 1 --tail 1)" = 'try 1' ]
opweave status twice --json | has '"attempts":[{' '"submitted":"' '"started":"' '"ended":"' '"command":["sh"' '"backend_id":'
exits 1 opweave run --name quiet --stall-timeout 1s -- sleep 600
opweave status quiet --json | has '"reason":"stalled"'

# Signals and services.
opweave run --detach --name saver --timeout 10m -- sh -c 'trap "exit 5" USR1; touch ready; while :; do sleep 0.1; done'
until [ -e ready ]; do sleep 0.1; done
opweave signal saver USR1
exits 5 opweave wait saver
cat >job.toml <<'END'
[[role]]
command = ["sh", "-c", "echo world $WORLD_SIZE ${OPWEAVE_ROLE_PS_ADDRS:+served}"]

[[role]]
name = "ps"
service = true
command = ["sleep", "600"]
END
opweave run job.toml | has world1served

# Sweeps and chains.
ids=$(opweave run --detach --name lr --sweep rate=0.1,0.01 --sweep seed=1..2 --max-running 2 -- \
  sh -c 'echo {rate} $seed; [ {rate}$seed != 0.012 ] || [ -e mended ]')
[ "$(wc -l <<<"$ids")" = 4 ]
exits 1 opweave wait 'lr-*'
[ "$(opweave logs lr-2)" = '0.1 2' ]
opweave list 'lr-*' --state failed --json | has '"name":"lr-4"' '"rate":"0.01"'
exits 1 opweave run --after lr-4 -- true
touch mended
opweave rerun --failed 'lr-*'
opweave wait 'lr-*'
opweave run --after 'lr-*' -- true

# Defaults and settings.
printf 'env = { SAID = "usual" }\n[profile.debug]\nenv = { SAID = "debug" }\n' >opweave.toml
[ "$(opweave run -- printenv SAID)" = usual ]
[ "$(opweave run --profile debug -- printenv SAID)" = debug ]
opweave queues --job job.toml --json | has '"name":"local"'
opweave run --dry-run --on docker --image trainer --mount datasets:/data:ro --set docker.user=1000 -- true |
  has datasets /data 1000

# Planning.
for schedule in v-half v-min; do
  opweave pipeline $schedule --ranks 2 --microbatches 4 --whole-model --data-parallel 2 --reduce-cost 2 \
    --output-size 4 --bandwidth 8 | opweave plan - --json --dot plan.dot >plan.json
  opweave check plan.json --svg plan.svg --trace trace.json
done
has digraph <plan.dot
has '<svg' <plan.svg
has '"ph":' <trace.json
opweave pipeline 1f1b --ranks 2 --microbatches 2 | opweave plan - --json | opweave check - --csv - | has 0F0
opweave compare --ranks 2 --microbatches 4 --json | has zero-bubble-v v-min
echo '{"blocks": [{"name": "a", "forward": 1, "backward": 2}, {"name": "b", "forward": 1, "backward": 2}]}' |
  opweave split - --ranks 2 --microbatches 4 --schedule gpipe --memory 1GiB --speed 1,2 --no-recompute --json |
  has '"cuts":[1]' '"split":["b"]' '"step_time":' '"peak_memory":'
