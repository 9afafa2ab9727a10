//! What is shipped, beside what git and tar make of the same folder.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use opweave_code::{Archive, Contents, unpack};
use tempfile::TempDir;

fn shell(folder: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    let ran = command.args(["-ec", script]).current_dir(folder).output();
    let ran = ran.unwrap();
    assert!(ran.status.success(), "{ran:?}");
    String::from_utf8_lossy(&ran.stdout).into_owned()
}

fn made_by(script: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    shell(folder.path(), script);
    folder
}

fn shipped(folder: &Path) -> BTreeSet<String> {
    let contents = Contents::of(folder, None).unwrap();
    let names = contents.files().map(|(path, _)| path.display().to_string());
    names.collect()
}

fn packed(folder: &Path) -> (Archive, Vec<u8>) {
    let (contents, mut bytes) = (Contents::of(folder, None).unwrap(), Vec::new());
    (contents.pack(&mut bytes, |_| Ok(())).unwrap(), bytes)
}

#[test]
fn the_files_are_those_that_git_tracks_or_would_add() {
    let repository = made_by(
        r#"git init -q .
        mkdir -p src/build build logs/keep deep/a/b .hidden
        printf '%s\n' '*.log' '!keep.log' /build 'logs/*' '!logs/keep' '**/b/*.tmp' '\#odd' 'space\ ' >.gitignore
        printf '%s\r\n' '*.py[co]' '!special.log' >src/.gitignore
        echo private >.git/info/exclude
        echo a.txt >.ignore
        touch a.log keep.log a.txt private '#odd' 'space ' space build/x build/forced src/build/x \
            src/m.pyc src/m.py src/special.log src/other.log src/forced.log logs/x logs/keep/y \
            deep/a/b/c.tmp deep/a/c.tmp .hidden/z
        git add -f build/forced src/forced.log"#,
    );
    for folder in [".", "src"].map(|it| repository.path().join(it)) {
        let listed = shell(
            &folder,
            "git ls-files -z --cached --others --exclude-standard",
        );
        let listed = listed.split_terminator('\0').map(str::to_owned);
        assert_eq!(shipped(&folder), listed.collect());
    }
}

#[test]
fn opweaveignore_has_the_last_word() {
    let folder = made_by(
        r"git init -q .; mkdir data; touch data/x tracked.md built.so; git add .
        printf '*.so\n' >.gitignore; git rm -q --cached built.so
        printf '\357\273\277data/\r\n*.md\r\n!built.so\r\n.*\r\n' >.opweaveignore",
    );
    assert_eq!(shipped(folder.path()), BTreeSet::from(["built.so".into()]));
}

#[test]
fn only_contents_decide_the_archive() {
    let first = made_by("mkdir d; echo a >d/a; echo b >b");
    let second = made_by("umask 077; echo b >b; mkdir d; echo a >d/a; touch -d 2001-01-01 b");
    assert_eq!(packed(first.path()), packed(second.path()));
    for change in ["chmod +x b", "echo c >b", "mv b c", "mkdir e"] {
        let before = packed(second.path()).0.digest;
        shell(second.path(), change);
        assert_ne!(packed(second.path()).0.digest, before, "{change}");
    }
}

#[test]
fn tar_and_unpack_give_the_folder_back_and_no_link_is_followed() {
    let outer = made_by(
        r#"mkdir project outside; echo secret >outside/key; cd project
        long=$(printf 'long%.0s' $(seq 60)); mkdir -p empty "$long"
        echo 1 >"$long/$long"; echo 2 >"$(printf 'not\377utf8\nname')"; echo 3 >run; chmod +x run
        ln -s ../outside folder; ln -s "$PWD/../outside/key" absolute; ln -s "$long/$long" inside
        ln -s loop loop; mkfifo pipe"#,
    );
    let project = outer.path().join("project");
    let contents = Contents::of(&project, None).unwrap();
    assert_eq!(
        Vec::from_iter(contents.broken_links()),
        [Path::new("folder")]
    );
    let (_, bytes) = packed(&project);
    fs::write(outer.path().join("code.tar.gz"), &bytes).unwrap();
    unpack(bytes.as_slice(), &outer.path().join("ours")).unwrap();
    shell(
        outer.path(),
        "rm project/pipe; mkdir theirs; tar -xzf code.tar.gz -C theirs
        for copy in ours theirs; do diff -r --no-dereference project $copy; [ -x $copy/run ]; done
        [ -z \"$(find ours ! -type l -perm /022)\" ]; ! gzip -dc code.tar.gz | grep -q secret",
    );
    let cut_short = &bytes[..bytes.len() - 4];
    assert!(unpack(cut_short, &outer.path().join("broken")).is_err());
}

#[test]
fn a_file_that_goes_or_becomes_a_link_after_the_listing_is_not_followed() {
    let folder = made_by("echo 1 >gone; echo 2 >swapped");
    let contents = Contents::of(folder.path(), None).unwrap();
    shell(folder.path(), "rm gone");
    contents.pack(Vec::new(), |_| Ok(())).unwrap();
    shell(folder.path(), "ln -sf /etc/passwd swapped");
    let error = contents.pack(Vec::new(), |_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("swapped"), "{error}");
}
