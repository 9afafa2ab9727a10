//! The `bucket` of a backend's table.

#![no_main]

// Its crate would bring the whole of AWS's SDK into this build.
#[path = "../../crates/opweave-bucket/src/address.rs"]
mod address;

use address::Address;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(address) = Address::try_from(text.to_owned()) else {
        return;
    };
    // It is stored with the job as it prints, and stands in messages.
    let printed = address.to_string();
    assert_eq!(Address::try_from(printed.clone()).as_ref(), Ok(&address));
    assert!(!printed.contains(char::is_control), "{printed:?}");

    // No password passes for a host, and no key leads out of the folder.
    let endpoint = address.endpoint().unwrap_or_default();
    assert!(!endpoint.contains(['@', '?', '#']), "{endpoint}");
    let key = format!("{}/{}file", address.name(), address.prefix());
    let is_odd = |part| matches!(part, "" | "." | "..");
    assert!(!key.split('/').any(is_odd), "{key}");
});
