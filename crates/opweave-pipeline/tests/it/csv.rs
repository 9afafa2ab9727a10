use opweave_graph::{Graph, Task, Transport};
use opweave_pipeline::csv::{self, Contents, Form};
use opweave_pipeline::{Error, Named, Pipeline};
use opweave_schedule::{ErrorKind, check, plan};
use opweave_text::Source;

const ONLY: &str = "0F0,0F1,0B0,0B1\r\n1F0,1B0,1F1,1B1\r\n";
const COMMS: &str = "0F0,0SEND_F0,0F1,0RECV_B0,0SEND_F1,0B0,0RECV_B1,0B1\n\
                     1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1\n";

fn read(text: &str) -> Result<Contents, Error> {
    let source = Source::from_bytes("stdin", text).unwrap();
    assert!(csv::is_csv(&source), "{text}");
    csv::read(&source)
}

#[test]
fn both_forms_come_back_as_they_went_out() {
    for &schedule in Named::ALL {
        let pipeline = Pipeline::new(schedule, 3, 7);
        let blocking = plan(&pipeline.clone().transport(Transport::Nccl).graph().unwrap()).unwrap();
        for written in [&blocking, &plan(&pipeline.graph().unwrap()).unwrap()] {
            let only = read(&csv::write(written, Form::ComputeOnly).unwrap()).unwrap();
            assert!(only.schedule.is_none());
            assert_eq!(only.graph.to_json(), blocking.graph().to_json());
            let comms = read(&csv::write(written, Form::ComputeComms).unwrap()).unwrap();
            assert_eq!(
                check(comms.schedule.unwrap()).unwrap().to_json(),
                blocking.to_json()
            );
        }
    }
}

#[test]
fn a_spreadsheets_file_reads_as_the_clean_one() {
    let clean = read(ONLY).unwrap().graph.to_json();
    for text in [
        "0F0;0F1;;0B0;0B1\n;1F0;\"(1B0;1F1)OVERLAP_F_B\";1B1;\n;;;;\n",
        "sep=;\n0F0;0F1;0B0;0B1\n1F0;1B0;1F1;1B1",
        "(0F0;0F1)OVERLAP_F_B\t0B0\t0B1\n\n1F0\t1B0\t1F1\t1B1\n",
        "\u{feff},\"0f0\", 0F1 ,0B0,0B1\n1F0,1B0,1F1,1B1,\n",
    ] {
        assert_eq!(read(text).unwrap().graph.to_json(), clean, "{text}");
    }
}

#[test]
fn the_checker_judges_the_files_own_transfers() {
    let verdict = |text: &str| check(read(text).unwrap().schedule.unwrap());
    assert_eq!(verdict(COMMS).unwrap().makespan(), 9.0);
    let kind = |from, to| verdict(&COMMS.replace(from, to)).unwrap_err().kind();
    assert_eq!(kind("1RECV_F0,", ""), ErrorKind::Transfer);
    assert_eq!(kind("0SEND_F0,", "0SEND_F0,0SEND_F0,"), ErrorKind::Transfer);
    assert_eq!(
        kind("0RECV_B0,0SEND_F1", "0SEND_F1,0RECV_B0"),
        ErrorKind::Hang
    );
}

#[test]
fn a_bad_file_gets_its_line_and_cause() {
    for (text, from, to, said) in [
        (
            ONLY,
            "\r\n1F0",
            "\n\n\n1F0junk",
            "stdin:4: cell 1 is not an action: `1F0junk`",
        ),
        (ONLY, "1B1", "1BW1", "older PyTorch"),
        (
            ONLY,
            "1F1",
            "1F99999999999",
            "stdin:2: cell 3 is not an action",
        ),
        (ONLY, "1F1", "1F0", "stdin:2: 1F0 is listed twice"),
        (ONLY, ",1F1", "", "stdin:2: 1F1 is missing"),
        (ONLY, ",0B1", "", "stdin:1: 0B1 is missing"),
        (ONLY, "0B1", "0I1", "stdin:1: 0W1 is missing"),
        (ONLY, "0B1", "0B1,0I1,0W1", "0I1 repeats half of 0B1"),
        (
            ONLY,
            "1B1",
            "1B1,0F2",
            "0F2 is on rank 1, but stage 0 is on rank 0",
        ),
        (
            COMMS,
            "1B1,",
            "1B1,1SEND_F1,",
            "stdin:2: 1SEND_F1 has no stage or microbatch",
        ),
        (
            ONLY,
            "1B1",
            "\"1B1\n\"\n\nx",
            "stdin:5: cell 1 is not an action: `x`",
        ),
        ("0UNSHARD", "", "", "nothing to compute"),
    ] {
        let error = read(&text.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn only_a_pipeline_can_be_written() {
    let refusal = |tasks: &[(&str, &str, &[&str])]| {
        let tasks = tasks
            .iter()
            .map(|&(name, actor, inputs)| Task::new(name, actor).inputs(inputs.iter().copied()));
        let plan = plan(&Graph::builder().tasks(tasks).build().unwrap()).unwrap();
        csv::write(&plan, Form::ComputeOnly)
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(&[("=cmd", "A", &[])]).contains("task `=cmd` is not named by stage"));
    assert!(refusal(&[("0F0", "A", &[])]).contains("no backward pass"));
    assert!(refusal(&[("0F1", "A", &[]), ("0B1", "A", &[])]).contains("no microbatch 0"));
    assert!(refusal(&[("0B0", "A", &[]), ("0F0", "A", &[])]).contains("0B0 runs before 0F0"));
    let unlinked: [(_, _, &[&str]); 4] = [
        ("0F0", "A", &[]),
        ("1F0", "B", &[]),
        ("1B0", "B", &[]),
        ("0B0", "A", &["1B0"]),
    ];
    assert!(refusal(&unlinked).contains("1F0 does not take just what"));
}

#[test]
fn the_form_with_b_and_w_but_no_i_is_named() {
    let old = "0F0,0B0,0W0\n1F0,1B0,1W0\n";
    let error = read(old).unwrap_err().to_string();
    assert!(
        error.starts_with("stdin:1: this is an older PyTorch's form"),
        "{error}"
    );
    assert_eq!(read(&old.replace('B', "I")).unwrap().graph.task_count(), 6);
}
