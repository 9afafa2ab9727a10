//! How a bucket is named in a backend's table.

use std::fmt;

use serde::{Deserialize, Serialize};

/// `s3://BUCKET/FOLDER`, or `https://HOST/BUCKET/FOLDER` for another store. The folder is optional.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    endpoint: Option<String>,
    name: String,
    /// Empty, or with a slash at its end.
    prefix: String,
}

impl Address {
    pub(crate) fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.prefix
    }
}

impl TryFrom<String> for Address {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // The text may hold a password, so it is not quoted.
        const FORMS: &str = "write a bucket as s3://NAME/FOLDER, or as https://HOST/NAME/FOLDER";
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("s3", text));
        let mut parts = rest.split('/').filter(|part| !part.is_empty());
        let endpoint = match scheme {
            "s3" => None,
            "http" | "https" => {
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
                let host = parts.next().filter(|host| host.chars().all(is_plain));
                Some(format!("{scheme}://{}", host.ok_or(FORMS)?))
            }
            _ => return Err(FORMS),
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let name = parts.next().filter(|name| name.chars().all(is_plain));
        let (name, folders) = (name.ok_or(FORMS)?.to_owned(), Vec::from_iter(parts));
        let is_odd = |it: &str| matches!(it, "." | "..") || it.contains(char::is_control);
        if is_odd(&name) || folders.iter().copied().any(is_odd) {
            return Err(FORMS);
        }
        let prefix = folders.iter().flat_map(|it| [it, "/"]).collect();
        Ok(Self {
            endpoint,
            name,
            prefix,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self.endpoint.as_deref().unwrap_or("s3:/");
        write!(f, "{start}/{}/{}", self.name, self.prefix)
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[test]
fn an_address_reads_back_as_it_prints() {
    for (text, printed) in [
        ("team", Some("s3://team/")),
        (" s3://team/a b//c/ ", Some("s3://team/a b/c/")),
        (
            "http://127.0.0.1:9000/team/x",
            Some("http://127.0.0.1:9000/team/x/"),
        ),
        ("gs://team", None),
        ("s3://", None),
        ("s3://team/../x", None),
        ("https://host/../team", None),
        ("https://key:secret@host/team", None),
        ("https://host?key=secret/team", None),
        ("https://ho\nst/team", None),
    ] {
        let address = Address::try_from(text.to_owned()).ok();
        assert_eq!(address.as_ref().map(Address::to_string).as_deref(), printed);
        assert_eq!(
            address,
            printed.and_then(|it| it.to_owned().try_into().ok())
        );
    }
}
