"""A recording as an attachment in the chat."""

from playwright.sync_api import expect

from harness.processes import wait_until
from harness.recordings import file_of, silence
from tests.support.scripted import last_prompt
from tests.support.speech import add_whisper, humming
from tests.webui.browsing import alerts, button, choose_files, send

ATTACH = "Attach files"


def test_a_recording_is_attached_as_its_transcript_once_a_model_can_make_one(site, page, tmp_path):
    recording = file_of(humming(2))
    choose_files(page, ATTACH, call_wav=recording)
    expect(alerts(page)).to_contain_text("call.wav is a recording, and no model that you may use")

    default = site.model, site.engine
    whisper = add_whisper(site, "whisper")
    site.model, site.engine = default
    try:
        # This is larger than any other attachment, or any JSON body, may be.
        quiet = tmp_path / "quiet.wav"
        quiet.write_bytes(file_of(silence(1100)))
        with page.expect_file_chooser() as dialog:
            button(page, ATTACH).click()
        dialog.value.set_files(quiet)
        expect(alerts(page)).to_contain_text("No speech was found in quiet.wav.")
        choose_files(page, ATTACH, call_wav=recording, bad_mp3=b"Not a sound")
        expect(alerts(page)).to_contain_text("bad.mp3 cannot be transcribed: it is damaged")
        expect(button(page, "Remove call.wav")).to_be_visible()
        send(page, "Sum this up")
        assert '<file name="call.wav">\nHello there.\n</file>\nSum this up<' in last_prompt(site)
    finally:
        whisper.stop()
        wait_until(lambda: site.http.delete("/v1/models/whisper").is_success)
