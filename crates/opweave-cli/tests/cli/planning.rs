//! `pipeline`, `plan` and `check`, as a shell would run them.

use opweave_testing::Ran;
use serde_json::Value;

use crate::user;

fn shell(script: &str) -> Ran {
    user().shell(script)
}

fn json(script: &str) -> Value {
    let ran = shell(script);
    assert_eq!(ran.stderr, "");
    ran.json()
}

const SMALL: &str = "opweave pipeline 1f1b --ranks 2 --microbatches 3 --transport nccl";

#[test]
fn the_commands_chain() {
    let chain = "opweave pipeline 1f1b --ranks 4 --microbatches 8 | opweave plan - --json | opweave check -";
    let ran = shell(chain);
    assert_eq!(
        (ran.success(), &*ran.stderr),
        ("ok: the schedule cannot hang, and its makespan is 33\n", "")
    );
    let verdict = json(&format!("{chain} --json"));
    assert_eq!(
        (&verdict["ok"], &verdict["makespan"]),
        (&true.into(), &33.into())
    );
}

#[test]
fn plan_shows_a_timeline_and_writes_each_file() {
    let user = user();
    let run = |script: &str| user.shell(script);
    let Ran {
        code,
        stdout: timeline,
        ..
    } = run(&format!(
        "{SMALL} | opweave plan - --svg a.svg --trace a.json --csv a.csv"
    ));
    assert!(
        code == 0 && timeline.starts_with("makespan 12, 25.0% idle, peak memory 2\n"),
        "{timeline}"
    );
    assert!(run("cat a.svg").stdout.starts_with("<svg "));
    assert!(json(&format!("cat {}/a.json", user.home().display()))["traceEvents"].is_array());
    assert_eq!(
        run("cat a.csv").stdout,
        "0F0,0F1,0B0,0F2,0B1,0B2\r\n1F0,1B0,1F1,1B1,1F2,1B2\r\n"
    );
    assert_eq!(run("opweave plan a.csv").stdout, timeline);
    let with_transfers = "opweave plan a.csv --csv - --csv-format compute_comms";
    assert!(
        run(with_transfers)
            .stdout
            .starts_with("0UNSHARD,0F0,0SEND_F0,0WAIT_SEND_F0,")
    );
    assert!(
        run(&format!("{with_transfers} | opweave check -"))
            .stdout
            .ends_with("makespan is 12\n")
    );
}

#[test]
fn a_hang_is_told_as_a_story_and_plan_mends_it() {
    let file = "printf '0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\\n\
                1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1\\n'";
    let Ran {
        code,
        stdout,
        stderr,
    } = shell(&format!("{file} | opweave check - --json"));
    let verdict: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        (code, &verdict["ok"], &verdict["makespan"]),
        (1, &false.into(), &Value::Null)
    );
    let story = "rank0 waits to send 0F1 to rank1, which waits to send 1B0 to rank0";
    assert!(
        verdict["message"].as_str().unwrap().contains(story) && stderr.contains(story),
        "{stderr}"
    );
    assert_eq!(
        json(&format!("{file} | opweave plan - --json"))["makespan"],
        9
    );
}

#[test]
fn costs_and_memory_come_from_flags() {
    let graph = json(&format!(
        "{SMALL} --forward-cost 2,3 --backward-cost 5 --memory 4 --memory-limit 8"
    ));
    let task = |name: &str| {
        let task = graph["tasks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|task| task["name"] == name)
            .unwrap();
        (
            task["cost"].as_i64().unwrap(),
            task["memory"].as_i64().unwrap(),
        )
    };
    assert_eq!(
        [task("0F1"), task("1F1"), task("1B0")],
        [(2, 4), (3, 4), (5, -4)]
    );
    assert_eq!(graph["memory_limit"], 8);
}

#[test]
fn each_refusal_has_its_exit_code_and_leaves_nothing() {
    let tasks =
        |tasks: &str| format!("echo '{{\"tasks\": [{tasks}]}}' | opweave plan - --svg a.svg");
    for (script, code, cause) in [
        (
            tasks(r#"{"name": "a", "actor": "A", "inputs": ["a"]}"#),
            1,
            "a",
        ),
        (
            tasks(r#"{"name": "a", "actor": "A", "inputs": ["nowhere"]}"#),
            2,
            "`nowhere`",
        ),
        (
            tasks(r#"{"name": "a", "actor": "A", "cots": 1}"#),
            2,
            "did you mean `cost`?",
        ),
        (
            tasks(r#"{"name": "a", "actor": "A"}"#) + " --csv a.csv",
            2,
            "CSV cannot hold this plan",
        ),
        (
            format!("{SMALL} --memory-limit 1 | opweave plan -"),
            1,
            "limit",
        ),
        (
            format!("{SMALL} | opweave check -"),
            2,
            "this is a graph, not a plan",
        ),
        (
            format!("{SMALL} --forward-cost 1,2,3"),
            2,
            "given for 3 stages",
        ),
        (
            format!("{SMALL} --memory 1,2 --input-cost 1,2,3"),
            2,
            "--memory has 2 values",
        ),
        (format!("{SMALL} --latency -1"), 2, "latency"),
        (
            format!("{SMALL} | opweave plan - --svg no/a.svg"),
            2,
            "cannot write no/a.svg",
        ),
        (
            "opweave pipeline 1f1 --ranks 2 --microbatches 2".into(),
            2,
            "1f1b",
        ),
        (
            "opweave plan absent.json".into(),
            2,
            "absent.json: cannot be read",
        ),
        ("opweave plan - --json --svg -".into(), 2, "only one of"),
    ] {
        let user = user();
        let Ran {
            code: exit,
            stdout,
            stderr,
        } = user.shell(&script);
        assert!(
            exit == code && stdout.is_empty() && stderr.contains(cause),
            "{script}: {exit} {stderr}"
        );
        assert_eq!(user.home().read_dir().unwrap().count(), 0, "{script}");
    }
}

#[test]
fn a_reader_that_stops_early_is_no_error() {
    let Ran { stdout, stderr, .. } =
        shell("opweave pipeline gpipe --ranks 16 --microbatches 512 | head -c 1");
    assert_eq!((stdout.as_str(), stderr.as_str()), ("{", ""));
}

#[test]
fn reorder_keeps_the_memory_limit_and_reports_its_bound() {
    let plan =
        "opweave pipeline gpipe --ranks 2 --microbatches 4 --memory-limit 2 | opweave plan -";
    assert_eq!(shell(plan).code, 1);
    let reorder = format!("{plan} --reorder --effort 0.01");
    let headline = "makespan 15 (the lower bound, so optimal), 20.0% idle, peak memory 2 of 2\n";
    assert!(shell(&reorder).stdout.starts_with(headline));
    assert_eq!(json(&format!("{reorder} --json"))["lower_bound"], 15);
    assert_eq!(
        json(&format!("{reorder} --json | opweave check - --json"))["makespan"],
        15
    );
}

#[test]
fn check_exports_a_stored_order_and_plan_says_that_it_does_not() {
    let user = user();
    let gpipe = "opweave pipeline gpipe --ranks 2 --microbatches 2 --memory-limit 1";
    user.shell(&format!(
        "{gpipe} | opweave plan - --reorder --effort 0 --json >re.json"
    ))
    .success();
    let ran = user.shell("opweave check re.json --csv - --svg a.svg --trace a.json");
    let is_reordered = |row: &str| row.matches(char::is_alphabetic).eq(["F", "B", "F", "B"]);
    assert_eq!(
        ran.success()
            .lines()
            .filter(|row| is_reordered(row))
            .count(),
        2
    );
    assert!(user.shell("cat a.svg").stdout.starts_with("<svg "));
    assert!(user.shell("cat a.json").json()["traceEvents"].is_array());
    let anew = user.shell("opweave plan re.json --csv -");
    assert!(
        anew.stderr.contains("stores another order"),
        "{}",
        anew.stderr
    );
    json(&format!(
        "{SMALL} | opweave plan - --json | opweave plan - --json"
    ));
}

#[test]
fn compare_runs_one_model_under_every_schedule() {
    let model = "--ranks 2 --microbatches 4 --forward-cost 4 --backward-cost 8 --memory 4";
    let rows = json(&format!("opweave compare {model} --memory-limit 4 --json"));
    let rows = rows.as_array().unwrap();
    let row = |name: &str| rows.iter().find(|row| row["schedule"] == name).unwrap();
    assert_eq!(row("1f1b")["makespan"], 30.0);
    assert_eq!(row("gpipe")["fits"], false);
    assert_eq!(rows[0]["makespan"], 25.0);
    let one =
        format!("opweave pipeline zero-bubble-v --whole-model {model} | opweave plan - --json");
    assert_eq!(json(&one)["makespan"], 25);
    assert_eq!(
        shell(&format!("opweave compare {model} --memory-limit 1")).code,
        1
    );
    assert_eq!(
        shell(&format!("opweave compare {model} --input-cost 1,2")).code,
        2
    );
}

#[test]
fn dot_marks_a_cycle_only_where_there_is_one() {
    let hang = "printf '0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\\n\
                1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1\\n'";
    let backwards = "printf '0B0,0F0\\n'";
    for (script, code, marked) in [
        (
            format!("{hang} | opweave check -"),
            1,
            &["WRITE 0F1 to rank1", "WRITE 1B0 to rank0"][..],
        ),
        (format!("{hang} | opweave plan -"), 0, &[]),
        (
            format!("{backwards} | opweave plan -"),
            1,
            &["COMPUTE 0B0", "COMPUTE 0F0"],
        ),
        (
            format!("{backwards} | opweave check -"),
            1,
            &["COMPUTE 0B0", "COMPUTE 0F0"],
        ),
        (format!("{backwards} | opweave plan - --reorder"), 0, &[]),
    ] {
        let ran = shell(&format!("{script} --dot -"));
        assert!(ran.stdout.starts_with("digraph ") && ran.stdout.ends_with("}\n"));
        let red = ran.stdout.lines().filter(|line| line.contains("color=red"));
        let labels = Vec::from_iter(red.filter_map(|line| line.split('"').nth(1)));
        assert_eq!((ran.code, &labels[..]), (code, marked), "{script}");
    }
}

#[test]
fn split_chooses_judges_and_says_how_many_ranks_would_fit() {
    let user = user();
    let block = |name, time: u8| {
        format!("- {{name: {name}, forward: {time}, backward: {time}, fixed_memory: 1024}}\n")
    };
    let blocks = [block("embed", 1), block("body", 2), block("head", 3)].concat();
    user.write("model.yaml", format!("blocks:\n{blocks}"));
    let run = |flags| {
        user.shell(&format!(
            "opweave split model.yaml --microbatches 4 {flags}"
        ))
    };
    let chosen = run("--ranks 2 --json --svg a.svg").json();
    assert_eq!(
        (&chosen["split"][0], &chosen["step_time"]),
        (&"head".into(), &30.0.into())
    );
    assert_eq!(chosen["peak_memory"][0], 2048.0);
    assert!(user.shell("cat a.svg").stdout.starts_with("<svg "));
    assert_eq!(run("--ranks 2 --at body --json").json()["step_time"], 42.0);
    let shown = run("--ranks 2").stdout;
    assert!(
        shown.starts_with("step time 30 s, with 1f1b\n")
            && shown.contains("embed to body  2.0 KiB"),
        "{shown}"
    );
    for (flags, code, told) in [
        ("--ranks 1 --memory 1KiB", 1, "3 ranks would do"),
        (
            "--ranks 2 --memory 1KiB --at head",
            1,
            "rank 0 needs 1.0 KiB more",
        ),
        ("--ranks 2 --at tail", 2, "no block has that name"),
        ("--ranks 2 --speed 1,2,3", 2, "--speed has 3 values"),
        ("--ranks 4", 2, "only 3 blocks"),
    ] {
        let ran = run(flags);
        assert!(
            ran.code == code && ran.stderr.contains(told),
            "{flags}: {}",
            ran.stderr
        );
    }
}

#[test]
fn split_chooses_an_order_that_it_judges_alike_from_a_file() {
    let blocks = "{name: a, forward: 1, backward: 5}, {name: b, forward: 3, backward: 4}";
    let split = "opweave split m.yaml --ranks 2 --microbatches 4 --json --schedule";
    let time = |script: &str| {
        let made = format!("echo 'blocks: [{blocks}]' >m.yaml; {script}");
        json(&made)["step_time"].as_f64().unwrap()
    };
    let auto = time(&format!("{split} auto"));
    assert!(auto < time(&format!("{split} 1F1B")));
    let stored = format!("{split} auto --csv o.csv >/dev/null; {split} o.csv");
    assert_eq!(time(&stored), auto);
    let typo = shell(&format!("{split} 1f1v"));
    assert!(
        typo.code == 2 && typo.stderr.contains("1f1b"),
        "{}",
        typo.stderr
    );
}
