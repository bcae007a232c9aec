use std::time::Duration;

use aws_sdk_s3::operation::RequestId;
use aws_sdk_s3::primitives::ByteStream;
use muster_sandbox::aws::{Aws, host};

use super::{assert_refused, sdk};

#[tokio::test]
async fn an_object_is_stored_read_and_deleted() {
    let aws = Aws::start(host::idle());
    aws.s3().create_bucket("files");
    let s3 = aws_sdk_s3::Client::new(&sdk(&aws));
    let key = "a b/c+d&é.env";
    // The SDK sends a stream as aws-chunked, and bytes as they are.
    let text = "A=1\r\n".repeat(30_000);
    for body in [ByteStream::from(text.clone().into_bytes()), ByteStream::from_body_1_x(text.clone())] {
        let put = s3.put_object().bucket("files").key(key).body(body).send().await.unwrap();
        assert!(put.request_id().is_some());
        let object = s3.get_object().bucket("files").key(key).send().await.unwrap();
        assert_eq!(object.body.collect().await.unwrap().to_vec(), text.as_bytes());
        s3.delete_object().bucket("files").key(key).send().await.unwrap();
    }
    assert_refused(s3.get_object().bucket("files").key(key).send().await, "NoSuchKey");
    assert_refused(s3.put_object().bucket("other").key(key).send().await, "NoSuchBucket");
}

#[tokio::test]
async fn a_listing_comes_in_pages_of_a_thousand_with_each_objects_age() {
    let aws = Aws::start(host::idle());
    aws.s3().create_bucket("files");
    for key in (0..1001).map(|n| format!("in/<{n:04}>")).chain(["out".into()]) {
        aws.s3().put("files", &key, "", Duration::from_secs(7200)).unwrap();
    }
    let list =
        aws_sdk_s3::Client::new(&sdk(&aws)).list_objects_v2().bucket("files").prefix("in/").max_keys(5000);
    let pages = list.into_paginator().send().try_collect().await.unwrap();

    assert_eq!(pages.iter().map(|page| page.contents().len()).collect::<Vec<_>>(), [1000, 1]);
    let last = &pages[1].contents()[0];
    assert_eq!(last.key(), Some("in/<1000>"));
    assert!(jiff::Timestamp::now().as_second() - last.last_modified().unwrap().secs() >= 7200);
}

#[tokio::test]
async fn a_secret_must_exist_and_fit() {
    let aws = Aws::start(host::idle());
    let arn = aws.secrets().create("tokens", None);
    let client = aws_sdk_secretsmanager::Client::new(&sdk(&aws));
    let put =
        |id: &str, bytes| client.put_secret_value().secret_id(id).secret_string("x".repeat(bytes)).send();
    let get = || client.get_secret_value().secret_id(&arn).send();

    assert_refused(get().await, "ResourceNotFoundException");
    put("tokens", 65_536).await.unwrap();
    assert_refused(put("tokens", 65_537).await, "ValidationException");
    assert_refused(put("other", 1).await, "ResourceNotFoundException");
    assert_eq!(get().await.unwrap().secret_string().map(str::len), Some(65_536));
}

#[tokio::test]
async fn unsigned_requests_are_refused() {
    let aws = Aws::start(host::idle());
    aws.s3().create_bucket("files");
    let http = reqwest::Client::builder().no_proxy().build().unwrap();

    assert_eq!(http.put(format!("{}/files/key", aws.url())).send().await.unwrap().status(), 403);
    assert!(aws.s3().objects("files").unwrap().is_empty());
    let json = http.post(aws.url()).header("x-amz-target", "secretsmanager.GetSecretValue").body("{}");
    assert!(json.send().await.unwrap().text().await.unwrap().contains("MissingAuthenticationToken"));
}
