import pytest


@pytest.mark.parametrize(("tag", "severity"), [("v0.6.0", "blocking"), ("v0.30.0", "warning"), ("v0.36.0", None)])
def test_an_image_is_judged_by_its_release(project, tag, severity):
    project.edit("v0.26.0", tag)
    assert [found for rule, found, _ in project.found() if rule == "image-version"] == [severity] * bool(severity)


def test_a_projects_own_packages_are_not_left_behind_in_silence(project):
    project.edit("v0.26.0", "v0.36.0")
    project.write("images/overlay-requirements.txt", "own==1")
    assert ("image-version", "warning", 2) in project.found()
    project.write("images/overlay-vllm-0.36.txt", "own==1")
    assert ("image-version", "warning", 2) not in project.found()
