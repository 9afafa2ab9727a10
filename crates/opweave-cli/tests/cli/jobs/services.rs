//! Roles that run beside the gang.

use opweave_testing::sorted;

use super::user;

/// The service comes first, and the gang ends only once that has spoken.
const JOB: &str = r#"
grace = "1s"
[[role]]
name = "board"
service = true
command = ["sh", "-c", "trap '' TERM; echo ${RANK-none} $LOCAL_WORLD_SIZE gpus=$CUDA_VISIBLE_DEVICES; touch up; exec sleep 600"]
[[role]]
command = ["false"]
"#;

#[test]
fn flags_size_the_gang_and_a_service_that_must_be_killed_spoils_nothing() {
    let user = user().env("RANK", "7");
    user.write("job.toml", JOB);
    let script = "until [ -e up ]; do sleep 0.1; done
        echo $RANK/$WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_WORLD_SIZE $OPWEAVE_ROLE_BOARD_ADDR";
    let ran = user.run("job.toml --name job -n 2 --gpus 1", script);
    assert_eq!(
        sorted(ran.success()),
        [
            "[0] 0/2 2 1 127.0.0.1",
            "[1] 1/2 2 1 127.0.0.1",
            "[2 board] none 1 gpus="
        ]
    );
    assert_eq!(
        user.opweave("logs job --rank 2").success(),
        "none 1 gpus=\n"
    );
}

#[test]
fn a_service_does_not_get_the_teams_resources() {
    let user = user();
    user.write("job.toml", JOB);
    user.write("opweave.toml", "resources = { gpus = 4 }");
    let ran = user.run("job.toml", "until [ -e up ]; do sleep 0.1; done");
    assert_eq!(ran.success(), "[1 board] none 1 gpus=\n");
}
