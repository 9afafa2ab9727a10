use opweave_testing::User;

use crate::user;

/// Runs `script` with 1 GiB of address space, and expects a refusal.
#[track_caller]
fn assert_refused(user: &User, script: &str, limit: &str) {
    let ran = user.shell(&format!("ulimit -v 1048576; {script}"));
    ran.fails(2, limit);
    assert!(ran.stderr.len() < 1000, "{script}");
}

#[test]
fn endless_input_is_refused() {
    let user = user();
    for (script, limit) in [
        ("opweave run - </dev/zero", "limit of 512 KiB"),
        (
            "TORCHXCONFIG=/dev/zero opweave run -- true",
            "limit of 512 KiB",
        ),
        ("opweave plan - </dev/zero", "limit of 256 MiB"),
        ("opweave check /dev/zero", "limit of 256 MiB"),
        (
            "truncate -s 1T a.json; opweave queues --from a.json",
            "limit of 256 MiB",
        ),
    ] {
        assert_refused(&user, script, limit);
    }
}

#[test]
fn deep_nesting_and_alias_bombs_are_refused() {
    let deep = "[".repeat(500_000);
    let level = |n: usize| format!("  a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let bomb = format!(
        "slurm:\n  a0: &a0 [x]\n{}",
        (1..12).map(level).collect::<String>()
    );
    let user = user();
    for (name, text, limit) in [
        ("a.json", format!("{{\"slurm\": {deep}"), "limit of 64"),
        ("a.toml", format!("slurm = {deep}"), "limit of 64"),
        ("a.yaml", format!("slurm: {deep}"), "limit of 64"),
        ("b.yaml", bomb, "limit of 1000000 values"),
    ] {
        user.write(name, text);
        assert_refused(&user, &format!("opweave run {name}"), limit);
    }
}

#[test]
fn huge_counts_are_refused_before_anything_is_built() {
    let user = user();
    user.write("far.csv", "4000000000F0,4000000000B0");
    user.write("long.csv", "0F0,".repeat(2_000_001));
    user.write("wide.csv", "0F0".to_owned() + &",".repeat(32_000_000));
    for (script, limit) in [
        (
            "opweave plan wide.csv",
            "more cells than the limit of 32000000",
        ),
        ("opweave run -n 4000000000 -- true", "100000"),
        ("opweave queues -n 4000000000", "100000"),
        (
            "opweave pipeline gpipe --ranks 9000000000000000000 --microbatches 9",
            "limit of 2000000",
        ),
        ("opweave plan far.csv", "3999999999F0 is missing"),
        (
            "opweave plan long.csv",
            "more tasks than the limit of 2000000",
        ),
    ] {
        assert_refused(&user, script, limit);
    }
}

#[test]
fn no_job_file_within_the_limits_runs_out_of_memory() {
    let user = user();
    let tables = |count: usize| format!("[{}]", "{a.b.c.d.e.f.g.h=1},".repeat(count));
    let variables = (0..500).map(|n| format!("V{n}='{}'\n", "x".repeat(1000)));
    let variables = String::from_iter(variables);
    let image = "image='a'\ncommand=['true']";
    let two_roles = format!("[[role]]\nname='a'\n{image}\n[[role]]\nreplicas=1000\n{image}");
    let too_large = "past the limit of 64 MiB";
    for (on, text, why) in [
        (
            "local",
            format!("[[role]]\ncommand=['true']\n[local]\nx={}", tables(26_000)),
            "`x`",
        ),
        (
            "local",
            format!("[[role]]\nreplicas=4096\ncommand=['true']\n[role.env]\n{variables}"),
            too_large,
        ),
        (
            "docker",
            format!("[[role]]\nreplicas=1000\n{image}\n[role.env]\n{variables}"),
            too_large,
        ),
        (
            "kubernetes",
            format!("{two_roles}\n[role.env]\n{variables}"),
            too_large,
        ),
        (
            "kubernetes",
            format!("{two_roles}\n[kubernetes.pod.spec]\nx={}", tables(1000)),
            too_large,
        ),
    ] {
        user.write("job.toml", text);
        if on == "local" || cfg!(all(feature = "docker", feature = "kubernetes")) {
            assert_refused(
                &user,
                &format!("opweave run --dry-run --on {on} job.toml"),
                why,
            );
        }
    }
}
