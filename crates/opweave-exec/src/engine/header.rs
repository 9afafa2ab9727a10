//! The message that goes ahead of a transfer on the device, or opens a collective.
//!
//! It is a value like any other. Its first tensor lists the layout and the place of every tensor
//! of the real value, and the rest are what travels of those that are on the host.

use crate::tensor::layout::{decode_layout, encode_layout};
use crate::tensor::{Layout, Tensor, Value};

#[derive(Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) layout: Layout,
    pub(crate) on_device: bool,
}

pub(crate) struct Header<'a> {
    pub(crate) entries: Vec<Entry>,
    /// One for each entry that is on the host.
    pub(crate) host: &'a [Tensor],
}

/// A header's first tensor.
pub(crate) fn describe(value: &[Tensor]) -> Tensor {
    let mut bytes = Vec::new();
    for tensor in value {
        encode_layout(tensor.layout(), &mut bytes);
        bytes.push(tensor.device_buffer().is_some().into());
    }
    bytes.into()
}

/// The tensors of `value` that are on the device, or those that are not.
pub(crate) fn only(value: &[Tensor], on_device: bool) -> impl Iterator<Item = Tensor> {
    value
        .iter()
        .filter(move |tensor| tensor.device_buffer().is_some() == on_device)
        .cloned()
}

/// Puts tensors from both places back in the order of `entries`.
pub(crate) fn merge(
    entries: &[Entry],
    host: impl IntoIterator<Item = Tensor>,
    device: Vec<Tensor>,
) -> Value {
    let (mut host, mut device) = (host.into_iter(), device.into_iter());
    entries
        .iter()
        .filter_map(|entry| {
            if entry.on_device {
                device.next()
            } else {
                host.next()
            }
        })
        .collect()
}

impl<'a> Header<'a> {
    pub(crate) fn read(message: &'a [Tensor]) -> Option<Self> {
        let (list, host) = message.split_first()?;
        let mut list = list.bytes().ok()?;
        let mut entries = Vec::new();
        while !list.is_empty() {
            entries.push(Entry {
                layout: decode_layout(&mut list)?,
                on_device: *list.split_off_first()? != 0,
            });
        }
        let on_host = entries.iter().filter(|entry| !entry.on_device).count();
        (on_host == host.len()).then_some(Self { entries, host })
    }
}

pub(crate) fn device_layouts(entries: &[Entry]) -> Vec<Layout> {
    entries
        .iter()
        .filter(|entry| entry.on_device)
        .map(|entry| entry.layout.clone())
        .collect()
}
