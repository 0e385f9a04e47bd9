"""Audio and heatmap files on the server. Each file is uploaded once, however many tasks reference it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from curator import annotation
from curator.annotation.pages import format_context_players
from curator.annotation.tasks import Json, Task


@dataclass(frozen=True)
class ClipMedia:
    file_names: Mapping[str, str]  # keys: `audio`, and optionally `heatmap` and `excerpt`, `turns` and `side`
    read_files: Callable[[Sequence[str]], Mapping[str, bytes] | None]  # by key; None if the audio is unreadable


class MediaProject:
    def __init__(
        self, client: "annotation.client.StudioClient", project_id: int, path_prefix: str, tasks: Iterable[Task]
    ) -> None:
        """`path_prefix` is the path of the server's public URL, such as `/labels`."""
        self._client, self.project_id, self._url_prefix = client, project_id, f"{path_prefix}/data/"
        self._upload_directory = f"upload/{project_id}/"
        uploads = (upload for task in tasks for upload in task.uploads)
        self._uploads = {upload.name: upload for upload in uploads if upload.path.startswith(self._upload_directory)}

    def is_serving(self, task: Task) -> bool:
        """Return False if the task's media project was deleted or the server's path prefix has changed."""
        return task.audio_url.startswith(self._url_prefix + self._upload_directory)

    def has_files(self, media: ClipMedia) -> bool:
        return all(name in self._uploads for name in media.file_names.values())

    def upload_missing(self, batch: Sequence[ClipMedia]) -> None:
        files: dict[str, bytes] = {}
        for media in batch:
            keys = [key for key, name in media.file_names.items() if name not in self._uploads and name not in files]
            if keys and (contents := media.read_files(keys)):
                files |= {media.file_names[key]: content for key, content in contents.items()}
        self._uploads |= {upload.name: upload for upload in self._client.upload_files(self.project_id, files)}

    def build_task(self, media: ClipMedia, *, note: str = "", **data: str) -> Json:
        uploads = {key: self._uploads[name] for key, name in media.file_names.items()}
        urls = {key: self._url_prefix + upload.path for key, upload in uploads.items()}
        players = format_context_players(urls.pop("turns"), urls.pop("side")) if "side" in urls else ""
        defaults = {"heatmap": "", "excerpt": urls["audio"], "note": players + note}
        return {"data": defaults | urls | data, "meta": {"uploads": [list(upload) for upload in uploads.values()]}}
