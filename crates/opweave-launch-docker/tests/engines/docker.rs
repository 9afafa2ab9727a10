#[tokio::test]
#[ignore = "needs a Docker engine"]
async fn docker_conforms() {
    crate::conforms().await;
}

#[tokio::test]
#[ignore = "needs a Docker engine"]
async fn the_log_holds_no_secret() {
    crate::logging::the_log_holds_no_secret().await;
}
