//! The login that `docker login` saved for a registry. The engine never looks it up itself.

use std::fs::File;
use std::io::{BufReader, ErrorKind};

use bollard::BollardRequest;
use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError as Fault, DockerCredential};

use crate::host;

const HEADER: &str = "X-Registry-Auth";

/// `None` if the user has not logged in to `server`. This may run a credential helper, and blocks.
pub(crate) fn find(server: &str) -> Result<Option<DockerCredentials>, String> {
    let Some(path) = host::config_dir().map(|folder| folder.join("config.json")) else {
        return Ok(None);
    };
    let config = match File::open(&path) {
        Ok(file) => BufReader::new(file),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(format!("cannot read {}: {error}", path.display())),
    };
    let mut login = DockerCredentials {
        serveraddress: Some(server.to_owned()),
        ..Default::default()
    };
    match docker_credential::get_credential_from_reader(config, server) {
        Ok(DockerCredential::IdentityToken(token)) => login.identitytoken = Some(token),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            (login.username, login.password) = (Some(user), Some(password));
        }
        Err(Fault::NoCredentialConfigured) => return Ok(None),
        Err(Fault::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            return Ok(None);
        }
        // What a helper printed may hold the secret.
        Err(Fault::HelperFailure { helper, .. }) => return Err(format!("`{helper} get` failed")),
        Err(Fault::HelperCommunicationError) => {
            let path = path.display();
            return Err(format!("cannot run the credential helper named in {path}"));
        }
        Err(fault) => {
            let fault = fault.to_string().to_lowercase();
            return Err(format!("{}: {fault}", path.display()));
        }
    }
    Ok(Some(login))
}

/// bollard writes the login in standard base64, while the engine reads base64url and silently
/// drops what it cannot read. Passwords with `?`, `>` or `~` would be lost.
pub(crate) fn make_url_safe(mut request: BollardRequest) -> BollardRequest {
    if let Some(value) = request.headers_mut().get_mut(HEADER)
        && let Ok(text) = value.to_str()
        && let Ok(mended) = text.replace('+', "-").replace('/', "_").parse()
    {
        *value = mended;
        value.set_sensitive(true);
    }
    request
}
