//! Under any ignore rules, a folder's copy has exactly the files that were listed. A damaged archive
//! is refused, or gives the same files.

#![no_main]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use opweave_code::{Contents, unpack};
use opweave_fuzz::{assert_peak_below, scratch};

const FILES: [&str; 5] = ["train.py", "a b.so", "data/x.bin", "data/deep/é", ".env"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    scratch(|folder| {
        let project = folder.join("project");
        fs::create_dir_all(project.join("data/deep")).unwrap();
        for name in FILES {
            fs::write(project.join(name), name).unwrap();
        }
        let mut rules = bytes.split(|&byte| byte == 0);
        for (name, rules) in [".gitignore", ".opweaveignore"].into_iter().zip(&mut rules) {
            fs::write(project.join(name), rules).unwrap();
        }
        let contents = match Contents::of(&project, None) {
            Ok(contents) => contents,
            Err(error) => return assert!(error.to_string().contains("ignore"), "{error}"),
        };
        let read = |(path, _): (&Path, _)| (path.into(), fs::read(project.join(path)).unwrap());
        let listed: BTreeMap<PathBuf, _> = contents.files().map(read).collect();

        let mut archive = Vec::new();
        contents.pack(&mut archive, |_| Ok(())).unwrap();
        assert_eq!(copy(&archive, &folder.join("whole")), Some(listed.clone()));
        if let Some(damage) = rules.next() {
            let length = archive.len();
            for pair in damage.chunks_exact(2) {
                archive[usize::from(pair[0]) * length / 256] ^= pair[1];
            }
            assert!(copy(&archive, &folder.join("damaged")).is_none_or(|it| it == listed));
        }
    });
    assert_peak_below(64);
});

fn copy(archive: &[u8], to: &Path) -> Option<BTreeMap<PathBuf, Vec<u8>>> {
    unpack(archive, to).ok()?;
    let (mut files, mut left) = (BTreeMap::new(), vec![to.to_owned()]);
    while let Some(path) = left.pop() {
        match fs::read_dir(&path) {
            Ok(entries) => left.extend(entries.map(|it| it.unwrap().path())),
            Err(_) => {
                let name = path.strip_prefix(to).unwrap().to_owned();
                files.insert(name, fs::read(&path).unwrap());
            }
        }
    }
    Some(files)
}
