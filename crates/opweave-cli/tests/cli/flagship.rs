//! The fine-tuning example on real Slurm, as the guides run it, with a tiny model.

use std::path::Path;

use opweave_testing::{Signal, signal, text, until, variable};

use crate::scenarios;
use crate::slurm::{MAIN, hurry, squeue};

const FINETUNE: &str = include_str!("../../../opweave-python/examples/finetune.py");

/// It has no dropout, whose masks depend on the number of ranks.
const MAKE_MODEL: &str = r#"
import tokenizers, torch, transformers
words = tokenizers.ByteLevelBPETokenizer()
words.train(["project/book.txt"], vocab_size=300, special_tokens=["<end>"], show_progress=False)
transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, eos_token="<end>").save_pretrained("tiny")
torch.manual_seed(0)
config = transformers.LlamaConfig(vocab_size=300, hidden_size=32, intermediate_size=32, num_hidden_layers=4, num_attention_heads=2)
transformers.LlamaForCausalLM(config).save_pretrained("tiny")
"#;

/// The edit that is shipped. It holds the first attempt at step 3 until the preemption has come.
const HOLD: &str = r#"    while step == 3 and __import__("os").environ["OPWEAVE_ATTEMPT"] == "1" and not pipe.stopping:
        print("ready")
        __import__("time").sleep(0.2)
        pipe.evaluate(batch, labels=labels)
"#;

#[test]
#[ignore = "needs Slurm, and Python with torch and transformers"]
fn it_resumes_after_a_preemption_and_then_on_other_ranks() {
    let python = variable("TEST_PYTEST_PYTHON");
    let user = crate::slurm::user(MAIN)
        .with_tools(text(Path::new(&python).parent().unwrap()))
        .env("PYTHONPATH", variable("TEST_SITE"))
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("HF_HUB_OFFLINE", "1")
        .env("USE_HUB_KERNELS", "0")
        .env("OMP_NUM_THREADS", "1");
    // Lines of many lengths, so that every batch has padding.
    user.write("project/book.txt", include_str!("../../../../LICENSE-MIT"));
    user.write("project/finetune.py", FINETUNE);
    user.write("make.py", MAKE_MODEL);
    user.shell("python make.py").success();
    let finetune = |flags: &str, options: &str| {
        let command = "python finetune.py book.txt --model ~/tiny --lr 0.01";
        let ran = user.shell(&format!(
            "cd project && opweave run {flags} -- {command} {options}"
        ));
        ran.success().to_owned()
    };
    let unbroken = losses(&finetune(
        "--workers 4",
        "--copies 2 --steps 9 --out ~/unbroken",
    ));
    assert!(unbroken.len() == 9 && unbroken[8].1 < 0.9 * unbroken[0].1);

    let (before, after) = FINETUNE.split_at(FINETUNE.find("    if pipe.stopping").unwrap());
    user.write("project/finetune.py", format!("{before}{HOLD}{after}"));
    let id = finetune(
        "--on slurm --queue 'cancel-l*' -n 2 --cpus 16 --workers 2 \
         --code . --requeue 1 --grace 1m --detach",
        "--copies 2 --steps 6 --out ~/tuned",
    );
    let id = id.trim();
    user.write("project/finetune.py", "raise SystemExit('too late')");
    // This attaches a client, and kills it. Nothing of the user's may then help the job along.
    user.await_ready(id, 1);
    for keeper in scenarios::keepers(&user) {
        signal(keeper, Signal::KILL);
    }
    until("the keeper's end", || scenarios::keepers(&user).is_empty());

    user.run("--queue cancel-high --cpus 16", "true").success();
    hurry(MAIN, id, "the end", || squeue(MAIN, id, "%T").is_empty());
    let (status, logs) = (user.outcome(id), user.opweave(&["logs", id]));
    assert_eq!(status["state"], "succeeded", "{logs:?}");
    assert_eq!(status["attempts"][0]["reason"], "preempted", "{status}");
    let attempt = |number| losses(user.opweave(&["logs", id, "--attempt", number]).success());
    assert_eq!(attempt("1"), unbroken[..3]);
    assert_eq!(attempt("2"), unbroken[3..6]);

    user.write("project/finetune.py", FINETUNE);
    let resumed = losses(&finetune("--workers 3", "--steps 9 --out ~/tuned"));
    assert_eq!(resumed.len(), 3);
    for (found, wanted) in resumed.iter().zip(&unbroken[6..]) {
        let is_close = found.0 == wanted.0 && (found.1 - wanted.1).abs() < 5e-4;
        assert!(is_close, "{resumed:?} should end {unbroken:?}");
    }

    user.write("project/book.txt", "Another text.");
    user.shell("cd project && python finetune.py book.txt --model ~/tiny --lr 0.01 --out ~/tuned")
        .fails(1, "choose a new --out");
}

fn losses(output: &str) -> Vec<(u32, f64)> {
    let parse = |line: &str| {
        let (step, loss) = line.split_once("step ")?.1.split_once(": loss ")?;
        Some((step.parse().unwrap(), loss.parse().unwrap()))
    };
    output.lines().filter_map(parse).collect()
}
