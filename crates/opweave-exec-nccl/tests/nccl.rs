//! The bindings against the real library and header in NVIDIA's wheels. No GPU is needed.
//!
//! `TEST_NCCL_WHEELS` lists folders of Python packages, each with one release of the wheel.

#![allow(unsafe_code, clippy::unwrap_used, clippy::panic)]

#[allow(dead_code)]
#[path = "../src/nccl/api.rs"]
mod api;

use std::ffi::CStr;
use std::fmt::Write;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, ptr};

use api::{Api, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use opweave_exec_nccl::Nccl;

struct Wheel {
    packages: PathBuf,
    /// As the wheel's metadata has it.
    version: String,
    header: String,
}

fn wheels() -> Vec<Wheel> {
    let folders =
        env::var_os("TEST_NCCL_WHEELS").expect("xtask/servers/nccl-up.sh sets TEST_NCCL_WHEELS");
    let wheel = |packages: PathBuf| {
        let mut names = fs::read_dir(&packages)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let version = names.find_map(|name| {
            Some(
                name.strip_prefix("nvidia_nccl_")?
                    .strip_suffix(".dist-info")?
                    .split_once('-')?
                    .1
                    .to_owned(),
            )
        });
        let header = fs::read_to_string(packages.join("nvidia/nccl/include/nccl.h")).unwrap();
        Wheel {
            packages,
            version: version.unwrap(),
            header,
        }
    };
    let wheels: Vec<_> = env::split_paths(&folders).map(wheel).collect();
    assert!(
        wheels.iter().any(|wheel| wheel.version == "2.28.9"),
        "the release that the bindings are for is missing"
    );
    wheels
}

impl Wheel {
    fn library(&self) -> PathBuf {
        self.packages.join("nvidia/nccl/lib/libnccl.so.2")
    }

    /// Compiles and runs `body` as a C `main`, which can `CHECK` things.
    fn check_in_c(&self, body: &str) {
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str| folder.path().join(name);
        // This is all that `nccl.h` needs of CUDA's toolkit.
        fs::write(
            file("cuda_runtime.h"),
            "#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;\ntypedef struct CUevent_st *cudaEvent_t;\n",
        )
        .unwrap();
        fs::write(file("cuda_fp16.h"), "#define __CUDA_BF16_TYPES_EXIST__\n").unwrap();
        let source = format!(
            "#include <limits.h>\n#include <stdint.h>\n#include <stdio.h>\n#include <nccl.h>\n\
             #define CHECK(...) if (!(__VA_ARGS__)) puts(#__VA_ARGS__);\n\
             int main(void) {{\n{body}\nputs(\"checked\");\n}}\n"
        );
        fs::write(file("check.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.current_dir(&folder)
            .args(["check.c", "-o", "check", "-I.", "-I"]);
        run(cc.arg(self.packages.join("nvidia/nccl/include")));
        assert_eq!(
            run(&mut Command::new(file("check"))),
            "checked\n",
            "in NCCL {}",
            self.version
        );
    }
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout.into_owned()
}

fn c_type(rust: &str) -> String {
    match rust.split_once(' ') {
        Some(("*mut", to)) => format!("{} *", c_type(to)),
        Some(("*const", to)) => format!("const {} *", c_type(to)),
        _ if rust == "Code" => "ncclResult_t".to_owned(),
        _ if rust == "usize" => "size_t".to_owned(),
        _ => rust.trim_start_matches("c_").to_owned(),
    }
}

/// Loading looks up every function, and fails if one is missing.
#[test]
#[ignore = "needs NVIDIA's wheel"]
fn each_release_loads_and_tells_its_version() {
    for wheel in wheels() {
        assert_eq!(
            Nccl::new().library(wheel.library()).version().unwrap(),
            wheel.version
        );
    }
}

/// Each in a process of its own, since a library that is already loaded comes first.
#[test]
#[ignore = "needs NVIDIA's wheel"]
fn the_wheel_is_found() {
    if let Some(folder) = env::var_os("SEARCH") {
        if let Some(file) = env::var_os("LOAD_FIRST") {
            Nccl::new().library(file).version().unwrap();
        }
        return println!(
            "\nfound {}",
            Nccl::new().search([folder]).version().unwrap()
        );
    }
    let found = |variables: &[(&str, &Path)]| {
        let mut child = Command::new(env::current_exe().unwrap());
        child
            .args(["the_wheel_is_found", "--ignored", "--nocapture"])
            .env("SEARCH", "");
        let output = run(child
            .env_remove("OPWEAVE_NCCL_LIBRARY")
            .envs(variables.iter().copied()));
        output
            .lines()
            .find_map(|line| line.strip_prefix("found "))
            .unwrap()
            .to_owned()
    };
    let wheels = wheels();
    for (wheel, other) in wheels.iter().zip(wheels.iter().cycle().skip(1)) {
        let (library, elsewhere) = (wheel.library(), ("SEARCH", &*other.packages));
        assert_eq!(found(&[("SEARCH", &wheel.packages)]), wheel.version);
        assert_eq!(found(&[("PYTHONPATH", &wheel.packages)]), wheel.version);
        assert_eq!(
            found(&[("LD_LIBRARY_PATH", library.parent().unwrap())]),
            wheel.version
        );
        assert_eq!(
            found(&[("OPWEAVE_NCCL_LIBRARY", &library), elsewhere]),
            wheel.version
        );
        assert_eq!(found(&[("LOAD_FIRST", &library), elsewhere]), wheel.version);
    }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn every_function_has_the_type_that_the_header_gives_it() {
    let mut checks = String::new();
    for (name, result, arguments) in Api::SIGNATURES {
        let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
        let arguments = if arguments.is_empty() {
            "void".to_owned()
        } else {
            arguments.join(", ")
        };
        writeln!(
            checks,
            "CHECK(__builtin_types_compatible_p(__typeof__({name}), {} ({arguments})))",
            c_type(result)
        )
        .unwrap();
    }
    wheels().iter().for_each(|wheel| wheel.check_in_c(&checks));
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn constants_and_sizes_are_those_of_the_header() {
    use {ncclDataType_t::*, ncclRedOp_t::*};
    let types = [
        ncclInt8,
        ncclUint8,
        ncclInt32,
        ncclUint32,
        ncclInt64,
        ncclUint64,
        ncclFloat16,
        ncclFloat32,
        ncclFloat64,
        ncclBfloat16,
    ];
    let mut facts: Vec<_> = types
        .map(|dtype| (format!("{dtype:?}"), dtype as usize))
        .into();
    facts.extend(
        [ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg].map(|op| (format!("{op:?}"), op as usize)),
    );
    let others = [
        ("ncclSuccess", api::SUCCESS as usize),
        ("ncclInProgress", api::IN_PROGRESS as usize),
        ("sizeof(ncclResult_t)", size_of::<api::Code>()),
        ("sizeof(ncclDataType_t)", size_of::<ncclDataType_t>()),
        ("sizeof(ncclRedOp_t)", size_of::<ncclRedOp_t>()),
        ("sizeof(ncclUniqueId)", size_of::<ncclUniqueId>()),
        ("_Alignof(ncclUniqueId)", align_of::<ncclUniqueId>()),
    ];
    facts.extend(others.map(|(fact, value)| (fact.to_owned(), value)));
    let checks: String = facts
        .iter()
        .map(|(fact, value)| format!("CHECK({fact} == {value})\n"))
        .collect();
    wheels()
        .into_iter()
        .for_each(|wheel| wheel.check_in_c(&checks));
}

/// Later releases add fields at the end, and earlier ones read only as many as they know.
#[test]
#[ignore = "needs NVIDIA's wheel"]
fn the_config_is_the_headers_own_but_for_blocking() {
    let config = api::config();
    macro_rules! fields {
        ($($field:ident),*) => {
            [$((stringify!($field), offset_of!(ncclConfig_t, $field), size_of_val(&config.$field), config.$field as i64)),*]
        };
    }
    let fields = fields!(
        size,
        magic,
        version,
        blocking,
        cgaClusterSize,
        minCTAs,
        maxCTAs,
        netName,
        splitShare,
        trafficClass,
        commName,
        collnetEnable,
        CTAPolicy,
        shrinkShare,
        nvlsCTAs,
        nChannelsPerNetPeer,
        nvlinkCentricSched
    );
    assert_eq!(
        fields.iter().map(|field| field.2).sum::<usize>(),
        size_of::<ncclConfig_t>()
    );
    for wheel in wheels() {
        let is_ours = wheel.version == "2.28.9";
        let mut checks =
            "ncclConfig_t config = NCCL_CONFIG_INITIALIZER;\nconfig.blocking = 0;\n".to_owned();
        for (name, offset, size, value) in fields
            .iter()
            .filter(|(name, ..)| is_ours || wheel.header.contains(&format!("{name};")))
        {
            writeln!(checks, "CHECK(offsetof(ncclConfig_t, {name}) == {offset} && sizeof config.{name} == {size})").unwrap();
            if is_ours || !["size", "version"].contains(name) {
                writeln!(checks, "CHECK((long long)config.{name} == {value}LL)").unwrap();
            }
        }
        wheel.check_in_c(&checks);
    }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn the_calls_that_need_no_gpu_answer_as_the_transport_expects() {
    for wheel in wheels() {
        // SAFETY: it is NCCL, which is never unloaded here. Each call has the arguments that
        // `nccl.h` asks for, or null ones that NCCL checks for.
        unsafe {
            let api = Box::leak(Box::new(
                Api::new(libloading::Library::new(wheel.library()).unwrap()).unwrap(),
            ));
            let mut ids = [ncclUniqueId { internal: [0; _] }; 2];
            assert_eq!(
                ids.each_mut().map(|id| (api.ncclGetUniqueId)(id)),
                [api::SUCCESS; 2]
            );
            assert_ne!(ids[0], ids[1]);
            // A value of empty tensors makes an empty group.
            assert_eq!(
                [(api.ncclGroupStart)(), (api.ncclGroupEnd)()],
                [api::SUCCESS; 2]
            );

            // The cause of an error is there without `NCCL_DEBUG`, and without a communicator.
            let code = (api.ncclCommGetAsyncError)(ptr::null_mut(), &mut 0);
            assert!(
                CStr::from_ptr((api.ncclGetErrorString)(code))
                    .to_str()
                    .unwrap()
                    .starts_with("invalid argument")
            );
            assert!(
                CStr::from_ptr((api.ncclGetLastError)(ptr::null_mut()))
                    .to_str()
                    .unwrap()
                    .contains("is NULL")
            );
            assert!(!(api.ncclGetErrorString)(1000).is_null());
        }
    }
}
